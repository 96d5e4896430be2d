"""Finds two faults of ptxas in Hopper machine code. Either gives wrong numbers or a crash, from PTX that is right.

Before 13.1, ptxas can work out a WGMMA's matrix descriptor from a register that it has not yet written. Before 13.3,
it can overwrite an operand in registers while an asynchronous WGMMA still reads it.
"""

import hashlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.nvidia.compiler import get_ptxas
from triton.runtime.cache import get_cache_manager

_FIRST_SOUND_PTXAS = 13, 3
_LINE = re.compile(r"^(?:(\.L_x_\d+):|\s+/\*([0-9a-f]+)\*/\s+(@\S+ )?\s*([\w.]+) *([^;]*);)", re.MULTILINE)
_REGISTER = re.compile(r"[-~]?(U?)R(\d+)")
_UNIFORM = 256  # sets of registers are bit masks, with the uniform registers above the others
# What ptxas builds descriptors with, and moves them with when it runs out of uniform registers.
_ARITHMETIC = re.compile(r"U?(MOV|IADD3|IMAD|LEA|LOP3|SHF|SGXT)\b|R2UR|VIADD")
_GROUPS = 4  # of WGMMAs in flight that are followed; no kernel has more


class Instruction(NamedTuple):
    address: str
    opcode: str
    operands: list[str]
    written: int
    successors: list[int]


def miscompilation(ptx: str, cubin: bytes) -> str | None:
    """What is wrong with `cubin`, if anything. Disassembling takes 0.6 s, so Triton's cache keeps the answer."""
    if "wgmma.mma_async" not in ptx or tuple(map(int, get_ptxas(90).version.split("."))) >= _FIRST_SOUND_PTXAS:
        return None
    cache = get_cache_manager(hashlib.sha256(Path(__file__).read_bytes() + cubin).hexdigest())
    if cached := cache.get_file("fault.txt"):
        return Path(cached).read_text() or None
    fault = find_fault(disassemble(cubin))
    cache.put(fault or "", "fault.txt")
    return fault


def disassemble(cubin: bytes) -> str:
    """Triton 3.8's nvdisasm is newer than its ptxas. It warns of each cubin's old format, but lists it all the same."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        return subprocess.check_output(command, stderr=subprocess.PIPE, text=True)


def find_fault(sass: str) -> str | None:
    code = _parse(sass)
    return next(_unset_descriptors(code), None) or next(_overwritten_operands(code), None)


def _registers(operand: str, count: int = 1) -> int:
    found = _REGISTER.match(operand)
    return ((1 << count) - 1) << int(found[2]) + _UNIFORM * len(found[1]) if found else 0


def _written(opcode: str, operands: list[str]) -> int:
    """The result is the first operand, or the second if a predicate comes before it."""
    name, *suffixes = opcode.split(".")
    if name in ("HGMMA", "QGMMA"):
        return _registers(operands[0], int(opcode.split("x")[1]) // 2)
    if name in ("WARPSYNC", "BAR", "NANOSLEEP", "BRX", "RET"):
        return 0
    count = int(suffixes[-1]) if name == "LDSM" and suffixes[-1].isdigit() else 4 if "128" in suffixes else 1
    count = 2 if {"64", "WIDE"} & {*suffixes} or opcode == "CS2R" else count
    second = name in ("SHFL", "LOP3", "ULOP3", "R2UR", "ATOMG") and "P" in operands[0]
    return _registers(operands[second], count)


def _parse(sass: str) -> list[Instruction]:
    lines: list[list[str]] = []
    labels = {}
    for label, *line in _LINE.findall(sass):
        if label:
            labels[label] = len(lines)
        else:
            lines.append(line)
    code = []
    for n, (address, predicate, opcode, text) in enumerate(lines):
        operands = text.strip().split(", ")
        jumps = [labels[label] for label in re.findall(r"\.L_x_\d+", text)] if opcode[:2] in ("BR", "CA") else []
        ends = opcode.startswith(("EXIT", "RET", "BRX", "BPT")) or (opcode == "BRA" and len(operands) == 1)
        onward = [n + 1] if (predicate or not ends) and n + 1 < len(lines) else []
        code.append(Instruction(address, opcode, operands, _written(opcode, operands), jumps + onward))
    return code


def _descriptors(instruction: Instruction) -> int:
    """Four uniform registers hold A's and B's. A has none if it is in registers."""
    if "GMMA" not in instruction.opcode:
        return 0
    first = next(operand for operand in instruction.operands if operand.startswith("gdesc[")).removeprefix("gdesc[")
    return _registers(first, 4) & ~(_registers(first, 2) if _registers(instruction.operands[1]) else 0)


def _unset_descriptors(code: list[Instruction]) -> Iterator[str]:
    """Follows backwards the registers that descriptors are made from. None may reach the kernel's start."""
    predecessors: list[list[int]] = [[] for _ in code]
    for n, instruction in enumerate(code):
        for successor in instruction.successors:
            predecessors[successor].append(n)
    needed = [_descriptors(instruction) for instruction in code]
    pending = [n for n, registers in enumerate(needed) if registers]
    while pending:
        after = pending.pop()
        for n in predecessors[after]:
            instruction, registers = code[n], needed[after] & ~code[n].written
            if registers != needed[after] and _ARITHMETIC.match(instruction.opcode):
                for operand in instruction.operands[2 if "P" in instruction.operands[0] else 1 :]:
                    registers |= _registers(operand)
            if registers & ~needed[n]:
                needed[n] |= registers
                pending.append(n)
    if code and needed[0]:
        number = needed[0].bit_length() - 1
        name = f"UR{number - _UNIFORM}" if number >= _UNIFORM else f"R{number}"
        yield f"a WGMMA's descriptor comes from {name}, which is unset"


def _overwritten_operands(code: list[Instruction]) -> Iterator[str]:
    """Follows every path, with the operands of each group of WGMMAs in flight. The last group is still open."""
    pending: list[tuple[int, tuple[int, ...]]] = [(0, (0,))] if code else []
    seen = set(pending)
    while pending:
        n, groups = pending.pop()
        instruction = code[n]
        if "GMMA" in instruction.opcode:
            groups = (*groups[:-1], groups[-1] | _registers(instruction.operands[1], 4))
            groups = (*groups, 0)[-_GROUPS:] if "gsb0" in instruction.operands else groups
        elif instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(instruction.operands[1], 16) :]
        elif any(instruction.written & group for group in groups):
            yield f"{instruction.opcode} at 0x{instruction.address} overwrites an operand of a WGMMA in flight"
        for state in {(successor, groups) for successor in instruction.successors} - seen:
            seen.add(state)
            pending.append(state)

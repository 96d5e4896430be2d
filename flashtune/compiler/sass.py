"""Finds two faults of ptxas in Hopper machine code. Either gives wrong numbers or a crash, from PTX that is right.

Before 13.1, ptxas can work out a WGMMA's matrix descriptor from a register that it has not yet written, or that
still holds something else. Before 13.3, it can overwrite an operand in registers while an asynchronous WGMMA still
reads it. A listing that cannot be followed may hide either, so it counts as a fault too.
"""

import functools
import operator
import re
import subprocess
import tempfile
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

import triton
from triton.backends.nvidia.compiler import get_ptxas

_FIRST_SOUND_PTXAS = 13, 3
_LINE = re.compile(r"^(?:(\.L_x_\d+):|\s+/\*([0-9a-f]+)\*/\s+(@\S+ )?\s*([\w.]+) *([^;\n]*);)", re.MULTILINE)
_REGISTER = re.compile(r"[-~]?(U?)R(\d+)")
_SPILL_SLOT = re.compile(r"\[R1(?:\+(0x[0-9a-f]+))?\]")
_WGMMA = re.compile(r"[HQ]GMMA\.64x(\d+)x\S+ R\d+, (R\d+\S*, )?gdesc\[UR(\d+)\]")
# A commit that ptxas cannot attach to a WGMMA becomes one that touches nothing, and only ends the group.
_COMMIT = "HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ, !UPT, gsb0"
_UNIFORM, _STACK = 256, 512  # sets of registers are bit masks. The uniform ones come second, and spill slots last.
# These give the sum of their inputs: additions, moves and spills.
_SUM = re.compile(r"(U?(MOV|IADD3)|VIADD|R2UR|CS2R|LDL|STL|IMAD\.IADD)\b|IMAD(?!\.WIDE|\.HI)\S* R\d+, RZ, RZ,")
_ARITHMETIC = re.compile(r"U?(IMAD|LEA|LOP3|SHF|SGXT)\b")  # ptxas works out addresses with these too
_FROM_OUTSIDE = re.compile(r"\[|SR_")  # memory, parameters and special registers
# The high half of a descriptor names a swizzling, and may have the stride of its 8 rows, in units of 16 bytes.
_HIGH_HALVES = {swizzling << 30 | stride for swizzling in (1, 2, 3) for stride in (0, 128 >> swizzling)}
# What a register must hold: any value, a constant, or an address plus constants. Or the need is a number, and the
# register plus that number must be a high half.
_ANY, _CONSTANT, _ADDRESS = "any", "constant", "address"
_Need = int | str
_MOST_NEEDS = 64  # only a counter in a loop gives more
_GROUPS = 4  # of WGMMAs in flight that are followed; no kernel has more


class Instruction(NamedTuple):
    address: str
    opcode: str
    operands: list[str]
    written: int
    successors: list[int]
    is_predicated: bool

    def __str__(self) -> str:
        return f"{self.opcode} {', '.join(self.operands)}"


def miscompilation(ptx: str, cubin: bytes) -> str | None:
    """What is wrong with `cubin`, if anything."""
    if "wgmma.mma_async" not in ptx or tuple(map(int, get_ptxas(90).version.split("."))) >= _FIRST_SOUND_PTXAS:
        return None
    return find_fault(disassemble(cubin), ptx)


def disassemble(cubin: bytes) -> str:
    """Triton 3.8's nvdisasm is newer than its ptxas. It warns of each cubin's old format, but lists it all the same."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        return subprocess.check_output(command, stderr=subprocess.PIPE, text=True)


def find_fault(sass: str, ptx: str = "") -> str | None:
    """In a kernel that has WGMMAs. Its PTX tells of any unusual descriptors that it is meant to have."""
    meant = {int(constant) % 2**64 >> 32 for constant in re.findall(r"64\s[^;]*, (-?\d+);", ptx)}
    try:
        code = _parse(sass)
        return next(_bad_descriptors(code, _HIGH_HALVES | meant), None) or next(_overwritten_operands(code), None)
    except (LookupError, ValueError) as error:
        return f"its listing cannot be checked: {error!r}"


@functools.lru_cache(4096)
def _registers(operand: str, count: int = 1) -> int:
    if found := _REGISTER.match(operand):
        return ((1 << count) - 1) << int(found[2]) + _UNIFORM * len(found[1])
    slot = _SPILL_SLOT.match(operand)
    return ((1 << count) - 1) << _STACK + int(slot[1] or "0", 16) // 4 if slot else 0


def _name(registers: int) -> str:
    number = registers.bit_length() - 1
    return "the stack" if number >= _STACK else f"UR{number - _UNIFORM}" if number >= _UNIFORM else f"R{number}"


@functools.lru_cache(4096)
def _written(opcode: str, *operands: str) -> int:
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
    if len(lines) != sum(";" in line or line.lstrip().startswith("/*") for line in sass.splitlines()):
        raise ValueError("an instruction has an unknown form")
    code = []
    for n, (address, predicate, opcode, text) in enumerate(lines):
        operands = text.strip().split(", ")
        is_jump = opcode.startswith(("BRA", "BRX", "JM"))
        jumps = [labels[label] for label in re.findall(r"\.L_x_\d+", text)] if is_jump or "CALL" in opcode else []
        is_mma, whole = "GMMA" in opcode or "gdesc" in text, f"{opcode} {text.strip()}"
        if (is_jump and not jumps) or (is_mma and not _WGMMA.match(whole) and whole != _COMMIT):
            raise ValueError(f"{opcode} at 0x{address} has an unknown form")
        ends = opcode.startswith(("EXIT", "RET", "BRX", "BPT")) or (opcode == "BRA" and len(operands) == 1)
        onward = [n + 1] if (predicate or not ends) and n + 1 < len(lines) else []
        written = _written(opcode, *operands[: 1 + ("P" in operands[0])])
        code.append(Instruction(address, opcode, operands, written, jumps + onward, bool(predicate)))
    return _with_swaps(code)


def _with_swaps(code: list[Instruction]) -> list[Instruction]:
    """ptxas exchanges two registers by three XORs. Here the second does it all, and the others write nothing."""
    xors: dict[int, list[int]] = {}  # by pair of registers
    for n, (_, opcode, operands, written, _, is_predicated) in enumerate(code):
        is_xor = opcode.endswith("LOP3.LUT") and operands[-2] == "0x3c" and not is_predicated
        pair = _registers(operands[1]) | _registers(operands[2]) if is_xor else 0
        if xors:
            xors = {other: places for other, places in xors.items() if other == pair or not other & written}
        if pair & written:
            xors.setdefault(pair, []).append(n)
            if [code[place].written for place in xors[pair]] == [written, pair ^ written, written]:
                for place, swapped in zip(xors.pop(pair), (0, pair, 0), strict=True):
                    code[place] = code[place]._replace(opcode="SWAP", written=swapped)
    return code


def _bad_descriptors(code: list[Instruction], high_halves: set[int]) -> Iterator[str]:
    """Follows backwards the registers that descriptors are made from, each with what it must hold."""
    predecessors: list[list[int]] = [[] for _ in code]
    pending: deque[tuple[int, _Need, int]] = deque()
    for n, instruction in enumerate(code):
        for successor in instruction.successors:
            predecessors[successor].append(n)
        if "GMMA" in instruction.opcode and (mma := _WGMMA.match(str(instruction))):
            lows = (0b0100 if mma[2] else 0b0101) << _UNIFORM + int(mma[3])  # A has no descriptor if it is in registers
            pending += (n, 0, lows << 1), (n, _ADDRESS, lows)
    needed: defaultdict[_Need, list[int]] = defaultdict(lambda: [0] * len(code))  # before each instruction
    while pending:
        after, need, registers = pending.popleft()
        while registers and len(predecessors[after]) == 1 and (n := predecessors[after][0]) < after:
            if code[n].written & registers:
                break
            after = n
        if not (registers := registers & ~needed[need][after]):
            continue
        needed[need][after] |= registers
        for n in predecessors[after]:
            instruction = code[n]
            may_keep = instruction.is_predicated and isinstance(need, int)
            pending.append((n, need, registers if may_keep else registers & ~instruction.written))
            written = registers & instruction.written
            while written:
                written -= (register := written & -written)
                inputs = _inputs(instruction, register, need, high_halves)
                if inputs is None or len(needed) > _MOST_NEEDS:
                    writer = f"{instruction.opcode} at 0x{instruction.address}"
                    yield f"a WGMMA's descriptor comes from {_name(register)}, which {writer} set for something else"
                else:
                    pending.append((n, *inputs))
    if needed and (unset := max(registers[0] for registers in needed.values())):
        yield f"a WGMMA's descriptor comes from {_name(unset)}, which is unset"


def _inputs(instruction: Instruction, register: int, need: _Need, high_halves: set[int]) -> tuple[_Need, int] | None:
    """What an instruction needs of which registers, to write what is needed of `register`. None if it cannot."""
    if instruction.opcode == "SWAP":
        return need, instruction.written ^ register
    is_sum = _SUM.match(str(instruction))
    operands = instruction.operands[2 if "P" in instruction.operands[0] else 1 :]
    word = register.bit_length() - (instruction.written & -instruction.written).bit_length() if is_sum else 0
    sources = [_registers(operand) << word for operand in operands if _registers(operand)]
    registers = sum(set(sources))
    is_outside = any(_FROM_OUTSIDE.search(operand) and not _registers(operand) for operand in operands)
    is_arithmetic = is_sum or _ARITHMETIC.match(instruction.opcode)
    if need == _ANY:
        return _ANY, registers if is_arithmetic else 0
    if need == _ADDRESS:
        if is_sum:
            return None if is_outside else (_ADDRESS, registers)
        return (_ANY, registers) if is_arithmetic or instruction.opcode in ("SEL", "USEL", "PRMT", "UPRMT") else None
    if is_outside:
        return None
    if isinstance(need, str) or not is_sum or len(sources) > 1 or re.search(r"[-~]U?R\d", str(instruction)):
        return _CONSTANT, registers
    if not word and "IMAD.IADD" not in instruction.opcode:
        added = sum(int(operand, 16) for operand in operands if "0x" in operand[:3])
        need += added + (".X" in instruction.opcode and added % 8 == 7)  # the low half borrows, and carries back
    return (need % 2**32, registers) if registers or need % 2**32 in high_halves else None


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
        elif instruction.written & functools.reduce(operator.or_, groups):
            yield f"{instruction.opcode} at 0x{instruction.address} overwrites an operand of a WGMMA in flight"
        for successor in instruction.successors:
            if (successor, groups) not in seen:
                seen.add((successor, groups))
                pending.append((successor, groups))
    mmas = {n for n, instruction in enumerate(code) if "GMMA" in instruction.opcode}
    if not mmas or not mmas <= {n for n, _ in seen}:
        raise ValueError("it has no WGMMA, or one that no path reaches")

"""Lets Triton's interpreter run the Hopper kernels, on a made-up card of a few SMs.

Each role runs until it has to wait, and all that is asynchronous ends as late as it may. So it finds a deadlock, a
buffer that is read too early or reused too soon, and an accumulator that is read before its wait.
"""

import re
import threading
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from gluon_interpreter import Language, Smem, converted, plain, replace_gluon, scalar, tensor
from triton.runtime.interpreter import _get_np_dtype, _interpreter

from flashtune.compiler.ptx import ReplicateConsumer
from flashtune.core.plan import COUNTER, Plan, Pointer, TensorMap
from flashtune.cpu import interpreter
from flashtune.hardware.cards import CARDS
from flashtune.kernels import hopper

DEVICE = replace(CARDS["h200"].device, name="a Hopper card in Triton's interpreter", sms=4)
_DTYPES = {"bool": tl.uint8, "float8_e4m3fn": tl.float8e4nv, "float16": tl.float16, "bfloat16": tl.bfloat16}


class Barrier:
    def __init__(self, count):
        self.count, self.pending, self.bytes, self.phase, self.copies = count, count, 0, 0, []

    def update(self, arrivals=0, expected=0):
        self.pending, self.bytes = self.pending - arrivals, self.bytes + expected
        assert self.pending >= 0, "more arrivals than an mbarrier expects"
        if self.pending == self.bytes == 0:
            self.pending, self.phase = self.count, self.phase ^ 1

    def has_passed(self, parity):
        while self.phase == parity and self.copies:
            self.copies.pop()()
        return self.phase != parity


class Role:
    def __init__(self, first_warp, warps):
        self.first_warp, self.warps, self.turn, self.is_ready = first_warp, warps, threading.Semaphore(0), lambda: True
        self.mmas, self.stores, self.copies = deque(), [], []


class Program:
    """Its roles are threads, of which one runs at a time."""

    def __init__(self, consumers, warps=4):
        self.role, self.barriers, self.flag, self._consumers = Role(0, warps), {}, 1, consumers
        self._turn = threading.Semaphore(0)

    def wait_until(self, condition):
        if not condition():
            (role := self.role).is_ready = condition
            self._turn.release()
            role.turn.acquire()
            assert condition(), "deadlock"

    def specialise(self, functions, warps, registers):
        functions, warps = [functions[0]] * (self._consumers - 1) + functions, [4] * self._consumers + warps
        running, errors = [Role(sum(warps[:n]), count) for n, count in enumerate(warps)], []

        def run(role, function, arguments):
            role.turn.acquire()
            try:
                function(*arguments)
                assert not role.mmas and not role.stores, "a role ended while its WGMMAs or stores ran"
            except BaseException as error:
                errors.append(error)
            running.remove(role)
            self._turn.release()

        for role, (function, arguments) in zip([*running], functions, strict=True):
            threading.Thread(target=run, args=(role, function, arguments), daemon=True).start()
        while running:  # If none is ready, each is woken to fail where it waits.
            self.role = next((role for role in reversed(running) if role.is_ready()), running[0])
            self.role.turn.release()
            self._turn.acquire()
        if errors:
            raise errors[0]


class Descriptor:
    def __init__(self, tensor_map, address):
        self._view, self._address, self.layout = tensor_map.view, address, tensor_map.layout
        self.dtype, self.block_shape = _DTYPES.get(self._view.dtype, tl.float32), list(tensor_map.block)
        self.block_type = SimpleNamespace(nbytes=int(np.prod(self.block_shape)) * self._view.item_bytes)

    def locate(self, corner, buffer):
        """The address of each element of a box, and whether it is in bounds."""
        assert list(buffer.shape) == self.block_shape and buffer.dtype == self.dtype
        addresses, inside = np.uint64(self._address), True
        axes = np.ix_(*(start + np.arange(size) for start, size in zip(plain(corner), self.block_shape, strict=True)))
        for places, size, stride in zip(axes, self._view.shape, self._view.strides, strict=True):
            addresses = addresses + places.astype("u8") * np.uint64(stride * self._view.item_bytes)
            inside = inside & (places >= 0) & (places < size)
        return addresses, inside

    def read(self, addresses, inside):
        dtype = _get_np_dtype(self.dtype)
        return _interpreter.load(addresses, inside, np.zeros(addresses.shape, dtype), dtype)


class Mma:
    """A WGMMA's result, which only another WGMMA can use until a wait has covered it."""

    def __init__(self, result, operands):
        self.result, self.shape, self.operands = result, result.shape, operands


def _values(x):
    return converted(x.read() if isinstance(x, Smem) else x.handle.data, x.dtype, tl.float32)


class Card:
    """The instructions, each of which acts on the present role of the present program."""

    def warpgroup_mma(self, a, b, total, use_acc=True, is_async=False):
        assert is_async and a.dtype == b.dtype and self.program.role.warps in (4, 8)
        product = _values(a).astype("f8") @ _values(b)
        before = (total.result if isinstance(total, Mma) else total).handle.data
        assert before.shape == product.shape
        operands = [(x, x.read().tobytes()) for x in (a, b) if isinstance(x, Smem)]
        mma = Mma(tensor((product + before if use_acc else product).astype("f4"), tl.float32), operands)
        self.program.role.mmas.append(mma)
        return mma

    def warpgroup_mma_wait(self, later, deps):
        mmas = self.program.role.mmas
        while len(mmas) > plain(later):
            unchanged = (buffer.read().tobytes() == seen for buffer, seen in mmas.popleft().operands)
            assert all(unchanged), "a WGMMA's operand was overwritten while it ran"
        results = tuple(x.result if isinstance(x, Mma) and x not in mmas else x for x in deps)
        return results if len(results) > 1 else results[0]

    def _barrier(self, buffer):
        return self.program.barriers[buffer.memory.ctypes.data, buffer.places.item()]

    def init(self, buffer, count):
        self.program.barriers[buffer.memory.ctypes.data, buffer.places.item()] = Barrier(count)

    def expect(self, buffer, size):
        self._barrier(buffer).update(1, plain(size))

    def arrive(self, buffer):
        self._barrier(buffer).update(1)

    def wait(self, buffer, parity):
        self.program.wait_until(lambda: self._barrier(buffer).has_passed(plain(parity)))

    def tma_load(self, descriptor, corner, barrier, buffer):
        tile, barrier = descriptor.read(*descriptor.locate(corner, buffer)), self._barrier(barrier)
        buffer.poison()
        barrier.copies.append(lambda: (buffer.write(tile), barrier.update(expected=-tile.nbytes)))

    def tma_store(self, descriptor, corner, buffer, adds=False):
        addresses, inside = descriptor.locate(corner, buffer)

        def store():
            tile = buffer.read() + descriptor.read(addresses, inside) if adds else buffer.read()
            _interpreter.store(addresses, tile, inside)

        self.program.role.stores.append(store)

    def store_wait(self, later=0):
        while len(stores := self.program.role.stores) > later:
            stores.pop(0)()

    def start_copy(self, buffer, pointers, mask):
        tile = tl.load(pointers, mask, 0.0)
        buffer.poison()
        self.program.role.copies.append(lambda: buffer.store(tile))

    def commit_group(self):
        pass

    def wait_group(self, later):
        assert later == 0
        while copies := self.program.role.copies:
            copies.pop()()

    def mbarrier_arrive(self, buffer):
        barrier, role = self._barrier(buffer), self.program.role
        copies, role.copies, barrier.pending = role.copies, [], barrier.pending + 1
        barrier.copies.append(lambda: ([copy() for copy in copies], barrier.update(1)))

    def assembly(self, text, constraints, operands, dtype, is_pure=False, pack=1):
        """What each piece of inline PTX means."""
        text, role = plain(text), self.program.role
        if "mad.lo.s32 at" in text:
            return self._on_own_barrier(text, *operands[1:])
        if "wait_group" in text:
            self.store_wait()
        if "atom.relaxed" in text:
            tl.store(operands[0], tl.where((index := tl.load(operands[0])) >= operands[1], 0, index + 1))
            return index
        if "ld.acquire" in text:
            return self.program.wait_until(lambda: plain(tl.load(operands[0]) >= operands[1]))
        if "red.release" in text:
            return tl.atomic_add(*operands)
        if "red.global.add.v4" in text:  # A thread has two columns of two rows.
            rows, columns = np.indices(operands[1].handle.data.shape)
            addresses = operands[0] + tensor(columns % 2 * 4 + (rows & 8), tl.int64)
            return tl.atomic_add(addresses.to(tl.pointer_type(tl.float32)), operands[1], sem="relaxed")
        if shift := re.search(r"shr.u32 \$0, id, (\d)", text):
            return scalar(32 * role.first_warp >> int(shift[1]))
        if "ld.volatile" in text:
            return scalar(self.program.flag)
        if re.search("griddepcontrol|wait_group|prefetch|barrier.cta|dynamic_smem", text):
            return scalar(0)
        return _arithmetic(text, dtype, *operands)

    def _on_own_barrier(self, text, index, value):
        if "st.volatile" in text:
            self.program.flag = int("setp" in text and (self.program.flag or value.handle.data.any()))
            return
        place, barriers = int(re.search(r"at\+(-?\d+)", text)[1]) + 8 * plain(index), self.program.barriers
        if "mbarrier.init" in text:
            barriers[place] = Barrier(plain(value))
        elif "try_wait" in text:
            self.program.wait_until(lambda: barriers[place].has_passed(plain(value)))
        elif "setp" not in text or plain(value):
            barriers[place].update(self.program.role.warps)


def _arithmetic(text, dtype, x, y=None, z=None):
    """A packed pair is kept as two rounded fp32 values."""
    narrow = tl.bfloat16 if "bf16x2" in text else tl.float16

    def packed(values):
        return values.to(narrow).to(tl.float32).to(tl.int32, bitcast=True)

    def unpacked(words):
        return words.to(tl.float32, bitcast=True)

    if "e4m3x2" in text:
        halves = converted(x.handle.data.view("u1"), tl.float8e4nv, narrow).reshape(*x.handle.data.shape, 2, -1)
        return [tensor(halves[..., n, :].view(_get_np_dtype(dtype[n]))[..., 0], dtype[n]) for n in (0, 1)]
    if "cvt.rn.relu" in text:
        return tl.maximum(x, 0.0, tl.PropagateNan.ALL).to(narrow)
    if "cvt.rn" in text:
        return packed(x)
    if "add.rn" in text:
        return packed(unpacked(x) + unpacked(y))
    if "fma.rn.sat" in text:
        return tensor(np.nan_to_num(tl.fma(x, y, z).handle.data).clip(0, 1), tl.float32)
    if "vote.sync" in text:
        return x * y
    if "@a and.b32" in text:
        return tl.where(y != 0, x.to(tl.float32), 0.0).to(dtype)
    assert re.match(r"mov.b32|shfl|shl.b32|{ .reg .b16 a, b; mov.b32 {a, b}, \$2; cvt.f32", text), text
    return x if x.dtype == dtype else unpacked(x).to(dtype)


def install(monkeypatch):
    card, language, interpret, interpreted = Card(), Language(), interpreter.interpret, interpreter._interpreted
    language.inline_asm_elementwise, language.num_warps = card.assembly, lambda: card.program.role.warps
    language.warp_specialize = lambda *roles: card.program.specialise(*roles)
    card.MBarrierLayout = lambda: None

    def with_descriptors(leaf, tensors):
        if isinstance(leaf, TensorMap):
            return Descriptor(leaf, interpreted(Pointer(leaf.view), tensors).data_ptr())
        return interpreted(leaf, tensors)

    def launch_by_launch(plan, tensors):
        counter = torch.zeros(1, dtype=torch.int32)
        for launch in plan.launches:
            card.consumers = sum(r.warp_groups for r in launch.rewrites if isinstance(r, ReplicateConsumer)) or 1
            card.program, card.warps = Program(1), launch.warps
            interpret(Plan([launch]), tensors | {COUNTER.buffer: counter})
            assert counter == 0, "a launch did not leave its counter at 0"

    def around_program(run, *arguments):
        card.program = Program(card.consumers, card.warps)
        run(*arguments)

    replaced = {"gl": language, "fence_async_shared": lambda: None} | dict.fromkeys(
        ("mbarrier", "tma", "async_copy"), card
    )
    replaced |= {name: getattr(card, name) for name in vars(Card) if re.match("warpgroup|tma_|start_copy", name)}
    replaced["tma_add"] = lambda *arguments: card.tma_store(*arguments, adds=True)
    replace_gluon(monkeypatch, hopper, replaced, around_program)
    monkeypatch.setattr(tl, "inline_asm_elementwise", card.assembly)
    monkeypatch.setattr(interpreter, "_interpreted", with_descriptors)
    monkeypatch.setattr(interpreter, "interpret", launch_by_launch)
    monkeypatch.setattr("flashtune.runtime.dispatch.device_of", lambda where: DEVICE)

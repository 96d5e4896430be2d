"""Lets Triton's interpreter run the Ampere kernels, which are written in Gluon.

Layouts are ignored, and a program is one thread, so this shows nothing of races between warps. It does model the
copy pipeline: a buffer holds NaN from the start of a copy until the wait for its group.
"""

import sys
from collections import deque
from types import SimpleNamespace

import numpy as np
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

from flashtune.kernels import ampere
from flashtune.kernels.common import gluon_base, numerics


def _plain(value):
    return [_plain(one) for one in value] if isinstance(value, (list, tuple)) else getattr(value, "value", value)


def _tensor(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


class Smem:
    def __init__(self, data, dtype):
        self.data, self.dtype, self.shape = data, dtype, data.shape

    @classmethod
    def allocate(cls, dtype, shape, layout):
        empty = tl.full(_plain(shape), 0, tl.float32).to(dtype)
        buffer = cls(empty.handle.data, empty.dtype)
        buffer.poison()
        return buffer

    def poison(self):
        self.data[...] = 0x7FC0 if self.dtype == tl.bfloat16 else np.nan

    def index(self, n):
        return Smem(self.data[n.handle.data.item() if isinstance(n, tl.tensor) else _plain(n)], self.dtype)

    def slice(self, first, count, dim=0):
        return Smem(self.data[(*[slice(None)] * dim, slice(_plain(first), _plain(first + count)))], self.dtype)

    def permute(self, order):
        return Smem(self.data.transpose(order), self.dtype)

    def reinterpret(self, dtype, shape, layout):
        return Smem(self.data.reshape(_plain(shape)), dtype)

    def load(self, layout):
        return _tensor(self.data.copy(), self.dtype)

    def store(self, x):
        self.data[...] = x.handle.data


class Copies:
    def __init__(self):
        self.started, self.groups = [], deque()

    def start(self, buffer, pointers, mask):
        assert not any(np.shares_memory(buffer.data, other.data) for group in self.groups for other, _ in group)
        assert (pointers.handle.data[:, 0] % 16 == 0).all()
        self.started.append((buffer, tl.load(pointers, mask, 0.0)))
        buffer.poison()

    def commit_group(self):
        self.groups.append(self.started)
        self.started = []

    def wait_group(self, later):
        while len(self.groups) > _plain(later):
            for buffer, tile in self.groups.popleft():
                buffer.store(tile)


def _pairs(x):
    return _tensor(x.handle.data + np.roll(x.handle.data, -1, 1), x.dtype)


def _assembly(text, constraints, operands, dtype, *_):
    """What each piece of inline PTX means."""
    if "mad.wide" in text:
        return operands[0].to(tl.int64) * operands[1].to(tl.int64) + operands[2]
    if "red." in text:
        return tl.atomic_add(operands[0].to(tl.pointer_type(tl.float32)), operands[1])
    if "cvt.rn" in text:
        return numerics.round_to(operands[0], dtype)
    if "x2 $0" in text:
        return numerics.round_to(operands[0].to(tl.float32) + operands[1].to(tl.float32), dtype)
    assert "add.f32 $0" in text, text
    return _pairs(operands[0].to(tl.float32))


class Language:
    """Stands in for `gl`. What it does not define is Triton's."""

    def __init__(self):
        self.warps, self.allocate_shared_memory, self.inline_asm_elementwise = 4, Smem.allocate, _assembly

    def __getattr__(self, name):
        return (lambda *arguments: None) if name.endswith("Layout") else getattr(tl, name)

    def num_warps(self):
        return self.warps

    def arange(self, start, end, layout):
        return tl.arange(_plain(start), _plain(end))

    def full(self, shape, value, dtype, layout=None):
        return numerics.round_to(tl.full(_plain(shape), value, tl.float32), dtype)

    def zeros(self, shape, dtype, layout=None):
        return self.full(shape, 0, dtype)

    def zeros_like(self, x, dtype=None):
        return self.zeros(list(x.shape), dtype or x.dtype)

    def convert_layout(self, x, layout, assert_trivial=False):
        return x

    def to_tensor(self, x):
        return tl.full([], x, tl.int32)


def install(monkeypatch):
    """Replace Gluon in every module of the family."""
    ampere.kernels()
    language, copies = Language(), Copies()
    replaced = {"gl": language, "async_copy": copies, "mma_v2": numerics.dot, "sync_warps": lambda: None, "tl": tl}
    replaced |= {"start_copy": copies.start, "reinterpret": Smem.reinterpret}
    for module in [gluon_base, *(m for name, m in sys.modules.items() if name.startswith(ampere.__name__))]:
        for name, value in (vars(module) | {"tl": tl}).items():
            if name in replaced:
                monkeypatch.setattr(module, name, replaced[name], raising=False)
            elif isinstance(value, triton.runtime.JITFunction):
                monkeypatch.setattr(module, name, Kernel(value, language, copies) if "_kernel" in name else value.fn)
            elif name == "common_refusal":
                monkeypatch.setattr(gluon_base, "INTERPRETED", False)
    monkeypatch.setattr(tl.dtype, "value", property(lambda dtype: dtype), raising=False)  # as a constexpr has
    monkeypatch.setattr(tl.block_type, "layout", None, raising=False)


class Kernel:
    def __init__(self, function, language, copies):
        self.function, self.language, self.copies = InterpretedFunction(function.fn), language, copies

    def __getitem__(self, grid):
        def launch(*arguments):
            tiling = SimpleNamespace(**{name: field.value for name, field in vars(arguments[-1].value).items()})
            self.language.warps = tiling.warps
            self.function[grid](*arguments[:-1], tiling)
            assert not self.copies.started and not self.copies.groups, "a program ended while its copies ran"

        return launch

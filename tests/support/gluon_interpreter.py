"""What the stand-ins for Gluon share: tensors as numpy arrays, shared memory, and the language.

Layouts of registers are ignored, and all warps of a role are one thread, so nothing here shows a race among those.
"""

import builtins
import inspect
import sys
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from flashtune.kernels.common import gluon_base

_FLOATS = {"fp64": torch.float64, "fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_FLOATS["fp8e4nv"] = torch.float8_e4m3fn


def plain(value):
    """A constant or a scalar as Python's own number."""
    if isinstance(value, (list, tuple)):
        return [plain(one) for one in value]
    if isinstance(value, tl.constexpr):
        return plain(value.value)
    return value.handle.data.item() if isinstance(value, tl.tensor) else value


def tensor(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def scalar(value, dtype=tl.int32):
    return tl.tensor(TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def converted(data, source, target):
    """From one floating-point dtype to another. Unlike the interpreter, it rounds to the nearest."""
    values = torch.from_numpy(np.array(data, order="C").view("u1")).view(_FLOATS[source.name])
    return values.to(_FLOATS[target.name]).view(torch.uint8).numpy().view(interpreter._get_np_dtype(target))


class Smem:
    """A view of an allocation. `places` has the index of each element in it, as it lies before the swizzle."""

    def __init__(self, memory, places, dtype):
        self.memory, self.places, self.dtype, self.shape = memory, places, dtype, places.shape

    @classmethod
    def over(cls, memory, dtype, shape, layout):
        """Under a swizzle, each atom's rows lie together."""
        shape, item_bytes = plain(shape), dtype.primitive_bitwidth // 8
        places = np.arange(np.prod(shape))
        assert places.size * item_bytes == memory.size, "a buffer is reinterpreted at another size"
        if atom := getattr(plain(layout), "swizzle_byte_width", 0) // item_bytes:
            rows = np.prod(shape[-plain(layout).rank : -1])
            places = places.reshape(-1, shape[-1] // atom, rows, atom).transpose(0, 2, 1, 3)
        return cls(memory.view(interpreter._get_np_dtype(dtype)), places.reshape(shape), dtype)

    @classmethod
    def allocate(cls, dtype, shape, layout):
        size = np.prod(plain(shape)) * dtype.primitive_bitwidth // 8
        return cls.over(np.full(size, 255, "u1"), dtype, shape, layout)

    def reinterpret(self, dtype, shape, layout):
        first = self.places.min()
        return Smem.over(self.memory[first : first + self.places.size].view("u1"), dtype, shape, layout)

    def _with(self, places):
        return Smem(self.memory, places, self.dtype)

    def index(self, n):
        assert 0 <= plain(n) < self.shape[0]
        return self._with(self.places[plain(n)])

    def slice(self, first, count, dim=0):
        return self._with(self.places.take(builtins.range(plain(first), plain(first + count)), dim))

    def permute(self, order):
        return self._with(self.places.transpose(order))

    def reshape(self, shape):
        return self._with(self.places.reshape(plain(shape)))

    def overlaps(self, other):
        return np.shares_memory(self.memory, other.memory) and np.isin(self.places, other.places).any()

    def read(self):
        return np.ascontiguousarray(self.memory[self.places])

    def write(self, data):
        self.memory[self.places] = data

    def poison(self):
        """All ones are a NaN in every dtype."""
        self.write(np.full(self.memory.itemsize, 255, "u1").view(self.memory.dtype))

    def load(self, layout):
        return tensor(self.read(), self.dtype)

    def store(self, x):
        assert x.dtype == self.dtype and x.handle.data.shape == self.shape
        self.write(x.handle.data)


class Language:
    """Stands in for `gl`. What it does not define is Triton's."""

    NVMMASharedLayout, allocate_shared_memory = gl.NVMMASharedLayout, Smem.allocate

    def __getattr__(self, name):
        return (lambda *arguments: None) if name.endswith("Layout") else getattr(tl, name)

    def arange(self, start, end, layout):
        return tl.arange(plain(start), plain(end))

    def full(self, shape, value, dtype, layout=None):
        return (tl.full(plain(shape), 0, tl.float32) + value).to(dtype)

    def full_like(self, x, value):
        return self.full(list(x.shape), value, x.dtype)

    def zeros(self, shape, dtype, layout=None):
        return self.full(shape, 0, dtype)

    def zeros_like(self, x, dtype=None):
        return self.zeros(list(x.shape), dtype or x.dtype)

    def convert_layout(self, x, layout, assert_trivial=False):
        return x

    def to_tensor(self, x):
        kinds = {bool: tl.int1, int: tl.int32, float: tl.float32}
        return x if isinstance(x, tl.tensor) else scalar(plain(x), kinds[type(plain(x))])


def _range(*bounds):
    """A loop over run-time bounds counts in tensors."""
    steps = builtins.range(*plain(bounds))
    return map(scalar, steps) if any(isinstance(bound, tl.tensor) for bound in bounds) else steps


def _yielding_to_tensors(operator):
    return lambda left, right: NotImplemented if isinstance(right, tl.tensor) else operator(left, right)


def _with_tuples(function):
    """To the compiler a list is a tuple."""
    return lambda *given, **named: function(*(tuple(x) if type(x) is list else x for x in given), **named)


def _as_dataclass(aggregate):
    members = inspect.getmembers(aggregate, lambda member: isinstance(member, triton.runtime.JITFunction))
    fields = [*inspect.signature(aggregate.hash_attrs[0]).parameters][1:]
    return make_dataclass(aggregate.__name__, fields, namespace={name: method.fn for name, method in members})


def replace_gluon(monkeypatch, family, replaced, around_program):
    """In every module of the family. `around_program(run, *arguments)` runs each program of a Gluon kernel."""
    family.kernels()
    replaced = replaced | {"tl": tl, "range": _range, "sync_warps": lambda: None, "reinterpret": Smem.reinterpret}
    classes = {}
    for module in [gluon_base, *(m for name, m in sys.modules.items() if name.startswith(family.__name__))]:
        for name, value in (vars(module) | ({"tl": tl, "range": None} if "gl" in vars(module) else {})).items():
            if name in replaced:
                monkeypatch.setattr(module, name, replaced[name], raising=False)
            elif isinstance(value, triton.runtime.JITFunction):
                function = _Kernel(value.fn, around_program) if "_kernel" in name else _with_tuples(value.fn)
                monkeypatch.setattr(module, name, function)
            elif isinstance(value, type) and hasattr(value, "__triton_aggregate__"):
                monkeypatch.setattr(module, name, classes.setdefault(value, _as_dataclass(value)))
    monkeypatch.setattr(gluon_base, "INTERPRETED", False)
    monkeypatch.setattr(tl.dtype, "value", property(lambda dtype: dtype), raising=False)  # as a constexpr has
    monkeypatch.setattr(tl.block_type, "layout", None, raising=False)
    monkeypatch.setattr(tl.constexpr, "__rmod__", lambda right, left: left % right.value, raising=False)
    for name in ("__add__", "__sub__", "__mul__"):
        monkeypatch.setattr(tl.constexpr, name, _yielding_to_tensors(getattr(tl.constexpr, name)))

    def cast(source, target, *_):
        return TensorHandle(converted(source.data, source.dtype.scalar, target.scalar), target.scalar)

    for name in ("create_fp_trunc", "create_fp_ext", "create_fp_to_fp"):
        monkeypatch.setattr(interpreter_builder, name, cast)


class _Kernel:
    def __init__(self, function, around_program):
        def program(arguments):
            around_program(function, *map(_with_plain_tiling, arguments))

        self.fn, self._program = function, program

    def __getitem__(self, grid):
        return lambda *arguments: interpreter.GridExecutor(self._program, ["arguments"], grid)(arguments)


def _with_plain_tiling(argument):
    tiling = getattr(argument, "value", None)
    is_tiling = isinstance(tiling, gluon_base.Tiling)
    return SimpleNamespace(**{name: field.value for name, field in vars(tiling).items()}) if is_tiling else argument

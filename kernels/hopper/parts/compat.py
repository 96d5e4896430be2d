"""Gluon's names, in a form that works on Triton 3.6 to 3.9."""

from dataclasses import make_dataclass
from typing import TYPE_CHECKING, Any

from triton._C.libtriton import ir
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.language.core import _aggregate

from ...common.gluon_base import reinterpret as reinterpret


@builtin
def _reduce_add(descriptor: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    add = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(add, descriptor.handle, coordinates, source.handle)


if TYPE_CHECKING:
    from dataclasses import dataclass as aggregate
else:

    def aggregate(cls: type) -> type:
        """A value with typed fields and jitted methods. Triton 3.6 writes no constructor for one."""
        cls.__init__ = make_dataclass(cls.__name__, cls.__annotations__).__init__
        cls.__init__.__triton_builtin__ = True
        return _aggregate(cls)


tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_add = getattr(tma, "async_atomic_add", _reduce_add)

"""Runs the merge of partial results, and its backward pass."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ..core.call import View
from ..core.kernel import Choice
from . import routes
from .describe import layouts_of
from .request import Tensors


def _named(prefix: str, outs: Sequence[Tensor], lses: Sequence[Tensor]) -> Tensors:
    pairs = (("out", outs), ("lse", lses))
    return {f"{prefix}{name}_{n}": tensor for name, tensors in pairs for n, tensor in enumerate(tensors)}


def blanks(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = blanks([outs[0], lses[0]])
    _launch(_named("", outs, lses) | {"out": out, "lse": lse}, len(outs))
    return out, lse


def merge_gradients(d_out: Tensor, d_lse: Tensor, outs: list[Tensor], lses: list[Tensor]) -> list[Tensor]:
    d_outs, d_lses = blanks(outs), blanks(lses)
    _launch(_named("", outs, lses) | _named("d_", d_outs, d_lses) | {"d_out": d_out, "d_lse": d_lse}, len(outs))
    return d_outs + d_lses


def _launch(tensors: Tensors, count: int) -> None:
    key, buffers = ("merge", *tensors), (*tensors.values(),)
    launch = routes.recall(key, buffers) or routes.remember(key, buffers, _prepare(tensors, count))
    launch(tensors)


def _as_rows(name: str, view: View) -> View:
    """Gives an output or an LSE the axes (batch, positions, heads, dim)."""
    if "lse" in name:
        view = view.expand((1,) * (4 - len(view.shape)) + view.shape).permute(1, 3, 2, 0)
    return view.expand((1,) * (4 - len(view.shape)) + view.shape).without_idle_strides()


def _prepare(tensors: Tensors, count: int) -> Callable[[Tensors], None]:
    from ..kernels.portable.merge import plan_merge
    from . import dispatch  # these load Triton

    plan = plan_merge({name: _as_rows(name, view) for name, view in layouts_of(tensors).items()}, count)
    device = dispatch.device_of(where := tensors["out_0"].device)
    return dispatch.launcher(dispatch.select_plan(Choice("portable.merge", ()), plan, device), device, where)

"""Top-k attention and its indexer as PyTorch custom ops, with the gradient formula."""

import weakref
from typing import Any

import torch
from torch import Tensor

from ..core.errors import FlashtuneError
from ..core.problem import LATENT_DIMS
from ..runtime import passes
from ..runtime.describe import result_layouts
from ..runtime.request import Options, Tensors, TopK
from ..runtime.topk import check_topk
from .operators import LIBRARY, as_returned, define
from .sinks import sinks_gradient

NO_HIGHER_DERIVATIVE = "topk_attention has only a first derivative, in reverse mode"
# Without `v`, the values are the first `v_dim` columns of `k`, whose gradient then includes theirs.
_OPERANDS = "Tensor q, Tensor k, Tensor? v, Tensor indices, Tensor? sinks"
_SETTINGS = "SymInt v_dim, float? scale, bool causal, int block_size, bool deterministic"
_RESULTS, _GRADIENTS = ("out", "lse", "statistics"), ("d_q", "d_k", "d_v", "delta")


def may_read_once(head_dim: int, v_dim: int) -> bool:
    """Whether kernels can take V from their tiles of K, if it is K's first columns."""
    return head_dim == v_dim or (head_dim == LATENT_DIMS[0] and v_dim == LATENT_DIMS[1])


def _is_read_from(k: Tensor, v: Tensor) -> bool:
    if not (type(k) in (Tensor, torch.nn.Parameter) and type(v) is Tensor and k.ndim == v.ndim == 4) or k.is_meta:
        return False
    is_view = k.data_ptr() == v.data_ptr() and k.stride() == v.stride() and k.shape[:-1] == v.shape[:-1]
    return is_view and may_read_once(k.shape[-1], v.shape[-1])


def _given(**tensors: Tensor | None) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def attention_request(*arguments: Any) -> tuple[Tensors, Options]:
    """From the arguments of `ATTENTION`."""
    q, k, v, indices, sinks, v_dim, scale, causal, block_size, deterministic = arguments
    topk = TopK(block_size, k_is_v=v is None or _is_read_from(k, v), is_joint=v is None)
    options = Options(scale, causal, deterministic=deterministic, topk=topk)
    return _given(q=q, k=k, v=k[..., :v_dim] if v is None else v, indices=indices, sinks=sinks), options


def _forward_request(*arguments: Any) -> tuple[Tensors, Options]:
    tensors, options = attention_request(*arguments)
    return tensors, options._replace(wants_lse=True, training=True)


def _backward_request(d_out: Tensor, d_lse: Tensor | None, out: Tensor, statistics: Tensor, *arguments: Any) -> Any:
    tensors, options = attention_request(*arguments)
    return tensors | _given(out=out, statistics=statistics, d_out=d_out, d_lse=d_lse), options


def indexer_request(*arguments: Any) -> tuple[Tensors, Options]:
    """From the arguments of `INDEXER`."""
    q, k, weights, key_range, topk, causal, compress_ratio, block_size, local_blocks = arguments
    keys, selection = k.unsqueeze(2), TopK(block_size, False, False, topk, compress_ratio, local_blocks)
    return _given(q=q, k=keys, v=keys, weights=weights, key_range=key_range), Options(causal=causal, topk=selection)


def _operator(name: str, schema: str, pass_: str, request: Any, results: tuple[str, ...]) -> Any:
    def kernel(*arguments: Any) -> Any:
        tensors, options = request(*arguments)
        return as_returned(results, getattr(passes, pass_)(tensors, options), tensors["q"])

    def fake(*arguments: Any) -> Any:
        tensors, options = request(*arguments)
        check_topk(tensors, options, options.topk)
        q, layouts = tensors["q"], result_layouts(pass_, tensors, options)
        blank = {n: q.new_empty(v.shape, dtype=getattr(torch, v.dtype)) for n, v in layouts.items()}
        return as_returned(results, blank, q)

    return define(name, f"({schema}) -> ({', '.join(['Tensor'] * len(results))})", kernel, fake)


ATTENTION = _operator("topk_attention", f"{_OPERANDS}, {_SETTINGS}", "forward", _forward_request, _RESULTS)
_BACKWARD = _operator(
    "topk_attention_backward",
    f"Tensor d_out, Tensor? d_lse, Tensor out, Tensor statistics, {_OPERANDS}, {_SETTINGS}",
    "backward",
    _backward_request,
    _GRADIENTS,
)
INDEXER = _operator(
    "topk_indices",
    "Tensor q, Tensor k, Tensor? weights, Tensor? key_range, SymInt topk, bool causal, int compress_ratio, "
    "int block_size, int local_blocks",
    "forward",
    indexer_request,
    ("indices",),
)
REQUESTS = {ATTENTION: attention_request, INDEXER: indexer_request}


def _is_slice_of(k: Tensor, v: Tensor | None) -> bool:
    """Whether autograd knows `v` as the first columns of `k`, with nothing in between that would see its gradient."""
    if type(v) is not Tensor or v.grad_fn is None or v.grad_fn.name() != "SliceBackward0" or v._backward_hooks:
        return False
    node, output = v.grad_fn.next_functions[0]
    is_of_k = getattr(node, "variable", None) is k if k.is_leaf else (node, output) == (k.grad_fn, k.output_nr)
    return is_of_k and _is_read_from(k, v)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    """A slice of K needs a gradient of its own only if the program still holds it in the backward pass."""
    (q, k, v, indices, sinks), ctx.settings = inputs[:5], inputs[5:]
    is_deterministic = ctx.settings[-1] or torch.are_deterministic_algorithms_enabled()
    ctx.slice_of_k = weakref.ref(v) if not is_deterministic and _is_slice_of(k, v) else None
    ctx.save_for_backward(*output, q, k, None if ctx.slice_of_k else v, indices, sinks)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    out, lse, statistics, *operands = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    if ctx.slice_of_k and ctx.slice_of_k() is not None:
        operands[2] = operands[1][..., : out.shape[-1]]
    d_q, d_k, d_v, delta = _BACKWARD(d_out, d_lse, out, statistics, *operands, out.shape[-1], *ctx.settings[1:])
    d_sinks = sinks_gradient({"sinks": operands[4]}, lse, delta) if ctx.needs_input_grad[4] else None
    return d_q, d_k, None if operands[2] is None else d_v, None, d_sinks, *[None] * len(ctx.settings)


def _refuse(ctx: Any, *_: Any) -> Any:
    raise FlashtuneError(f"{NO_HIGHER_DERIVATIVE}; it cannot be differentiated twice")


torch.library.register_autograd(ATTENTION, _gradients, setup_context=_save, lib=LIBRARY)
torch.library.register_autograd(_BACKWARD, _refuse, lib=LIBRARY)

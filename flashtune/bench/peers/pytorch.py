"""The peers that come with PyTorch: SDPA's back ends, its varlen function, and standard attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...core.problem import Problem
from ...formulas.derivative import ONE, by_score
from ...formulas.text import parse
from ...measure.inputs import Inputs
from ...measure.work import Attend
from .contract import Peer, UnsupportedError, supports

_CUSTOM = ("dense-mask", "score-mod", "mask-mod")


def heads_first(inputs: Inputs) -> list[Tensor]:
    return [inputs.tensors[name].transpose(1, 2) for name in "qkv"]


def _is_causal(problem: Problem) -> bool:
    return problem.causal and problem.queries > 1


def _functions_as_mask(inputs: Inputs) -> Tensor:
    problem, q, (score_mod, mask_mod) = inputs.problem, inputs.tensors["q"], inputs.mods
    if score_mod and by_score(parse(problem.score_mod)) is not ONE:
        raise UnsupportedError("its score_mod is not a bias")
    sizes = problem.batch, problem.heads, problem.queries, problem.keys
    at = [torch.arange(size, device=q.device).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(sizes)]
    bias = score_mod(q.new_zeros(()), *at).to(q.dtype) if score_mod else q.new_zeros(())
    bias = torch.where(mask_mod(*at), bias, float("-inf")) if mask_mod else bias
    return bias.expand(torch.broadcast_shapes(bias.shape, (1, 1, *sizes[2:]))).contiguous()


def _dense_mask(inputs: Inputs) -> Tensor | None:
    """The window, the causal mask, ALiBi and the caller's mask or functions as one additive tensor."""
    problem, q = inputs.problem, inputs.tensors["q"]
    mask, (left, right) = inputs.tensors.get("attn_mask"), problem.window_size
    if problem.fingerprint:
        mask = _functions_as_mask(inputs)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, float("-inf")).to(q.dtype)
    if (left, right) == (-1, -1) and not problem.alibi:
        return mask
    key = torch.arange(problem.keys, device=q.device, dtype=torch.int32)
    query = torch.arange(problem.keys - problem.queries, problem.keys, device=q.device, dtype=torch.int32)
    ahead = key - query[:, None]
    bias = -inputs.tensors["alibi_slopes"][:, None, None] * ahead.abs() if problem.alibi else q.new_zeros(())
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    bias = torch.where(hidden, float("-inf"), bias).to(q.dtype)
    return bias if mask is None else bias + mask


def _sdpa(inputs: Inputs, backends: list[SDPBackend], **more: Any) -> Attend:
    problem, tensors = inputs.problem, heads_first(inputs)
    attend: Any = torch.nn.functional.scaled_dot_product_attention

    def call() -> Tensor:
        with sdpa_kernel(backends):
            return attend(*tensors, dropout_p=problem.dropout, enable_gqa=problem.group > 1, **more).transpose(1, 2)

    return call


def _backend(backend: SDPBackend, inputs: Inputs) -> Attend:
    problem = inputs.problem
    if problem.is_custom and backend != SDPBackend.FLASH_ATTENTION:
        supports(inputs, "dropout", "window", "alibi", *_CUSTOM)
        return _sdpa(inputs, [backend], attn_mask=_dense_mask(inputs))
    supports(inputs, "dropout")
    if _is_causal(problem) and problem.queries != problem.keys:
        raise UnsupportedError("its causal mask is aligned top-left")
    return _sdpa(inputs, [backend], is_causal=_is_causal(problem))


def _fa2(inputs: Inputs) -> Attend:
    """SDPA passes no window, packed batch or bottom-right mask on to FlashAttention-2, so those go to its operator."""
    problem, tensors = inputs.problem, inputs.tensors
    is_bottom_right = _is_causal(problem) and problem.queries != problem.keys
    if not (problem.varlen or "window" in problem.features or is_bottom_right):
        return _backend(SDPBackend.FLASH_ATTENTION, inputs)
    supports(inputs, "dropout", "window", "varlen")
    operands = [tensors.get(name) for name in ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k")]
    settings = problem.queries, problem.keys, problem.dropout, problem.causal, False
    window = dict(zip(("window_size_left", "window_size_right"), problem.window_size, strict=True))
    return lambda: torch.ops.aten._flash_attention_forward(*operands, *settings, **window)[0]


def _masked_sdpa(inputs: Inputs) -> Attend:
    problem = inputs.problem
    supports(inputs, "dropout", "window", "alibi", "key-mask", *_CUSTOM)
    plain = set(problem.features) <= {"causal", "dropout"}
    if plain and (not _is_causal(problem) or problem.queries == problem.keys):
        if problem.dtype != "float32":
            raise UnsupportedError("no mask is needed")
        return _sdpa(inputs, [SDPBackend.EFFICIENT_ATTENTION], is_causal=_is_causal(problem))
    return _sdpa(inputs, [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], attn_mask=_dense_mask(inputs))


def pytorch_default(inputs: Inputs) -> Attend:
    """What a program gets without the switch: PyTorch chooses the back end."""
    problem = inputs.problem
    if problem.varlen:
        return _torch_varlen(inputs)
    supports(inputs, "dropout", "key-mask", "dense-mask")
    if _is_causal(problem) and (problem.queries != problem.keys or problem.mask != "none"):
        raise UnsupportedError("no call of SDPA means this")
    more = {"attn_mask": inputs.tensors.get("attn_mask"), "is_causal": _is_causal(problem)}
    attend = partial(torch.nn.functional.scaled_dot_product_attention, dropout_p=problem.dropout, **more)  # type: ignore[arg-type]
    return lambda: attend(*heads_first(inputs), enable_gqa=problem.group > 1).transpose(1, 2)


def standard(inputs: Inputs) -> Attend:
    problem = inputs.problem
    supports(inputs, "dropout", "window", "alibi", "softcap", "key-mask", *_CUSTOM)
    scores_bytes = problem.batch * problem.heads * problem.queries * problem.keys * problem.item_bytes
    copies = {"backward": 5, "jvp": 8, "double_backward": 12}.get(problem.pass_, 3)
    if copies * scores_bytes > torch.cuda.mem_get_info()[0]:
        raise UnsupportedError("out of memory")
    (q, k, v), mask = heads_first(inputs), _dense_mask(inputs)

    def call() -> Tensor:
        rows = (q * problem.head_dim**-0.5).reshape(problem.batch, problem.kv_heads, -1, problem.head_dim)
        scores = (rows @ k.mT).view(problem.batch, problem.heads, problem.queries, problem.keys)
        if problem.softcap:
            scores = torch.tanh(scores / problem.softcap) * problem.softcap
        if mask is not None:
            scores += mask
        probabilities = torch.nn.functional.dropout(scores.softmax(-1), problem.dropout)
        return (probabilities.view(*rows.shape[:3], -1) @ v).view(*q.shape[:3], -1).transpose(1, 2)

    return call


def _torch_varlen(inputs: Inputs) -> Attend:
    from torch.nn.attention.varlen import varlen_attn

    problem, tensors = inputs.problem, inputs.tensors
    supports(inputs, "varlen", "window")
    if not problem.varlen:
        raise UnsupportedError("the batch is not packed")
    lengths = tensors["cu_seqlens_q"], tensors["cu_seqlens_k"], problem.queries, problem.keys

    def call() -> Any:
        k, v = (tensors[n].repeat_interleave(problem.group, 1) if problem.group > 1 else tensors[n] for n in "kv")
        return varlen_attn(tensors["q"], k, v, *lengths, window_size=problem.window_size)

    return call


FUSED: dict[str, Peer] = {
    "cudnn": partial(_backend, SDPBackend.CUDNN_ATTENTION),
    "fa2": _fa2,
    "efficient": partial(_backend, SDPBackend.EFFICIENT_ATTENTION),
    "sdpa-mask": _masked_sdpa,
    "torch-varlen": _torch_varlen,
}
UNFUSED: dict[str, Peer] = {"standard": standard, "math": partial(_backend, SDPBackend.MATH)}

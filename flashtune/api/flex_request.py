"""Makes a request of a `flex_attention` call whose functions have been traced, and runs it."""

from typing import Any

from torch import Tensor

from ..formulas.graph import apply
from ..formulas.text import parse, text_of
from ..runtime.request import Options, Tensors, laid_out_like
from .attend import attend
from .tracing import Traced

_NO_FUNCTION, _NO_MASK = Traced("", {}), Traced("True", {})
_SHARPNESS = 2.0**30  # the LSE of scores that are multiplied by so much is their maximum


def request_of(score: Traced | None, mask: Traced | None, tensors: Tensors, settings: Any) -> tuple[Tensors, Options]:
    scale, block_q, block_k, wants_lse, _ = settings
    # The blocks of a BlockMask count even if it has no mask_mod.
    score, mask = score or _NO_FUNCTION, mask or (_NO_MASK if block_q else _NO_FUNCTION)
    options = Options(scale, wants_lse=wants_lse, sdpa=True, **laid_out_like(tensors["q"]))
    options = options._replace(score_mod=score.text, mask_mod=mask.text, block_q=block_q, block_k=block_k)
    return tensors | score.tensors | mask.tensors, options


def attend_traced(score: Traced | None, mask: Traced | None, tensors: Tensors, settings: Any) -> list[Tensor]:
    """The output, and after it the LSE and the largest scores, if those are wanted."""
    (tensors, options), (*_, wants_lse, wants_max) = request_of(score, mask, tensors, settings), settings
    out, lse = attend(tensors.copy(), options)
    results = [out, lse] if wants_lse else [out]
    if wants_max:
        sharp = text_of(apply("mul", parse(options.score_mod or "score"), _SHARPNESS))[0]
        detached = {name: tensor.detach() for name, tensor in tensors.items()}
        results.append(attend(detached, options._replace(score_mod=sharp, wants_lse=True))[1] / _SHARPNESS)
    return results

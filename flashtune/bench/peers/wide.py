"""The specialists in head dims past 256."""

import importlib
import os
from importlib.util import find_spec

from ...measure.inputs import Inputs
from ...measure.work import Attend
from .contract import Peer, UnsupportedError, supports
from .pytorch import heads_first


def _check(inputs: Inputs) -> None:
    problem = inputs.problem
    supports(inputs)
    if not problem.is_wide or problem.head_dim != problem.v_dim or problem.queries != problem.keys:
        raise UnsupportedError("only self-attention at one head dim past 256")


def _ffpa(inputs: Inputs) -> Attend:
    _check(inputs)
    os.environ["FFPA_FORCE_NO_SDPA_FALLBACK"] = "1"  # or PyTorch's time could pass for its own
    attend = importlib.import_module("ffpa_attn").ffpa_attn_func
    options = {"is_causal": inputs.problem.causal, "enable_gqa": inputs.problem.group > 1, "backend": "cutedsl"}
    return lambda: attend(*heads_first(inputs), **options).transpose(1, 2)


def _open_cudnn(inputs: Inputs) -> Attend:
    _check(inputs)
    if inputs.leaves:
        raise UnsupportedError("no backward pass past head dim 256")
    attend = importlib.import_module("cudnn.sdpa.fwd.api_dsl").sdpa_fwd_wrapper_dsl_sm90
    return lambda: attend(*heads_first(inputs), is_causal=inputs.problem.causal)["o_tensor"].transpose(1, 2)


def wide_peers() -> dict[str, Peer]:
    by_package = ("ffpa_attn", "ffpa", _ffpa), ("cudnn", "cudnn-open", _open_cudnn)
    return {name: peer for package, name, peer in by_package if find_spec(package)}

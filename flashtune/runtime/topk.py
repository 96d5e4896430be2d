"""The checks of a request for top-k attention or its indexer, and the layouts that only those have."""

from dataclasses import replace

import torch

from ..core.call import View
from ..core.problem import Problem
from .checks import Expect, check
from .request import Options, Tensors, TopK


def check_topk(tensors: Tensors, options: Options, topk: TopK) -> Problem:
    """Gives the problem, as `check` does. To that function, the indexer's keys are one head that is K and V."""
    problem, expect = check(tensors, options), Expect(tensors, options)
    if not topk.picks:
        return _with_indices(expect, problem, topk)
    for name, last, axis in (("weights", problem.heads, "heads"), ("key_range", 2, "2")):
        if name in tensors:
            expect.exactly(name, f"(batch, queries, {axis})", (problem.batch, problem.queries, last))
    ranking = {"compress_ratio": topk.compress_ratio, "local_blocks": topk.local_blocks}
    problem = replace(problem, topk=topk.picks, topk_block=topk.block, indexer=True, k_is_v=True, **ranking)  # type: ignore[arg-type]
    return _valid(replace(problem, topk_per_head="weights" not in tensors), tensors["q"].is_cuda)


def _with_indices(expect: Expect, problem: Problem, topk: TopK) -> Problem:
    expect.dtype("indices", (torch.int32, torch.int64))
    indices = expect.tensors["indices"]
    shape, leading = tuple(indices.shape), (problem.batch, problem.queries)
    heads = shape[2] if len(shape) == 4 else 1
    if len(shape) not in (3, 4) or shape[:2] != leading or not (heads == 1 or heads == problem.kv_heads):
        expected = f"{(*leading, 'topk')} or {(*leading, problem.kv_heads, 'topk')}".replace("'", "")
        expect.shape("indices", False, f"(batch, queries, [KV heads,] topk) = {expected}")
    fields = {"topk_block": topk.block, "topk_per_head": bool(heads > 1), "k_is_v": topk.k_is_v}
    return _valid(replace(problem, topk=shape[-1], **fields), indices.is_cuda)  # type: ignore[arg-type]


def _valid(problem: Problem, on_gpu: bool) -> Problem:
    if violation := problem.violation(on_gpu):
        raise ValueError(violation.message.replace("topk_block", "block_size"))
    return problem


def topk_of(problem: Problem) -> TopK | None:
    """The options of the public call that poses a problem."""
    if problem.indexer:
        return TopK(problem.topk_block, False, False, problem.topk, problem.compress_ratio, problem.local_blocks)
    is_joint = problem.k_is_v and (problem.head_dim == problem.v_dim or not problem.deterministic)
    return TopK(problem.topk_block, problem.k_is_v, is_joint) if problem.topk else None


def topk_inputs(problem: Problem) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The dtypes and shapes of what that call takes beside Q, K and V."""
    rows = problem.batch, problem.queries
    if problem.indexer:
        return {} if problem.topk_per_head else {"weights": ("float32", (*rows, problem.heads))}
    return {"indices": ("int32", (*rows, *[problem.kv_heads] * problem.topk_per_head, problem.topk))}


def indexer_result(q_shape: tuple[int, ...], has_weights: bool, topk: int) -> View:
    return View.dense("indices", "int32", (*q_shape[: 2 if has_weights else 3], topk))


def as_rows(name: str, view: View) -> View:
    """The indices, the weights or the key ranges as (batch, queries, heads or 1, columns)."""
    if len(view.shape) == 4:
        return view
    padded = view.expand((1, *view.shape))
    return padded.permute(1, 2, 3, 0) if name == "weights" else padded.permute(1, 2, 0, 3)

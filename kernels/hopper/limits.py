"""What neither Hopper kernel takes."""

from flashtune.core.problem import Problem

from ..common.numerics import INTERPRETED
from .boxes import tile_width


def feature_obstacle(problem: Problem, largest_dim: int) -> str | None:
    if INTERPRETED:
        return "Triton's interpreter does not run Gluon"
    if problem.dtype == "float32":
        return "it takes only float16 and bfloat16"
    if max(problem.head_dim, problem.v_dim) > largest_dim:
        return f"it takes head dims up to {largest_dim}"
    if tile_width(problem.head_dim) != tile_width(problem.v_dim):
        return "the V dim is too far from the QK dim"
    if problem.mask == "dense":
        return "it takes no attn_mask that varies with the query or the head"
    return None

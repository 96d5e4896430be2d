"""What is valid in a problem with top-k indices, and how much work it is."""

from typing import TYPE_CHECKING

from .errors import Violation

if TYPE_CHECKING:
    from .problem import Problem

_FEATURES = {"topk", "per-head", "causal"}
_OF_ATTENTION, _OF_AN_INDEXER = {"sinks", "deterministic", "k-is-v"}, {"indexer"}
_SETTINGS = {"topk_block": 1, "topk_per_head": False, "k_is_v": False, "overlap": 0.0, "indexer": False}
_INDEXER_SETTINGS = {"compress_ratio": 1, "local_blocks": 0}
_LARGEST = 2**30  # so that sums of positions stay within 32 bits


def violation(problem: "Problem") -> Violation | None:
    if others := set(problem.features) - _FEATURES - (_OF_AN_INDEXER if problem.indexer else _OF_ATTENTION):
        return Violation("topk", f"{'an indexer' if problem.indexer else 'topk'} cannot go with {min(others)}")
    for name in ("topk", "topk_block", "compress_ratio"):
        if not 0 < getattr(problem, name) <= _LARGEST:
            return Violation(name, f"{name} is {getattr(problem, name)}; expected a number from 1 to 2^30")
    if problem.topk * problem.topk_block > _LARGEST:
        return Violation("topk", "topk × topk_block can be at most 2^30")
    if not 0 <= problem.overlap <= 1:
        return Violation("overlap", "overlap must be from 0 to 1")
    if problem.topk_per_head and problem.kv_heads == 1 and not problem.indexer:
        return Violation("topk_per_head", "topk_per_head needs more than one KV head")
    if problem.k_is_v and problem.head_dim != problem.v_dim and not problem.is_latent:
        return Violation("k_is_v", "k_is_v needs equal head dims, or 576 and 512")
    return _of_an_indexer(problem) if problem.indexer else None


def _of_an_indexer(problem: "Problem") -> Violation | None:
    if problem.pass_ == "backward":
        return Violation("pass_", "an indexer has no backward pass")
    if problem.kv_heads != 1 or not problem.k_is_v or problem.is_latent:
        return Violation("kv_heads", "an indexer has one head of keys, of at most 512 dims, and no values")
    if not problem.topk_per_head and (problem.topk_block > 1 or problem.local_blocks):
        return Violation("topk_block", "topk_block and local_blocks are for an indexer without weights")
    if not 0 <= problem.local_blocks <= problem.topk:
        return Violation("local_blocks", f"local_blocks is {problem.local_blocks}; expected 0 to topk")
    return None


def stray_setting(problem: "Problem") -> Violation | None:
    """A file may set a field that means nothing without another."""
    for needed, settings in (("topk", _SETTINGS), ("indexer", _INDEXER_SETTINGS)):
        for name, default in settings.items():
            if getattr(problem, name) != default and not getattr(problem, needed):
                return Violation(name, f"{name} needs {needed}")
    return None


def candidate_pairs(problem: "Problem", most: int | None = None) -> float:
    """The pairs of a query and a key in sight, in one head of one sequence, if a query has at `most` so many."""
    most, ratio = problem.keys if most is None else min(most, problem.keys), problem.compress_ratio
    if not problem.causal:
        return problem.queries * most

    def before(position: int) -> float:
        rising = min(max(position, 0), most * ratio)
        return rising**2 / (2 * ratio) + max(position - rising, 0) * most

    return before(problem.first_position + problem.queries) - before(problem.first_position)


def scored_pairs(problem: "Problem") -> float:
    return max(candidate_pairs(problem, None if problem.indexer else problem.topk * problem.topk_block), 1)


def text(problem: "Problem") -> str:
    """Such as "topk=16x128"."""
    named = {"compress": problem.compress_ratio * (problem.compress_ratio > 1), "local": problem.local_blocks}
    extras = (f" {name}={value}" for name, value in (named | {"overlap": problem.overlap}).items() if value)
    return f"topk={problem.topk}" + f"x{problem.topk_block}" * (problem.topk_block > 1) + "".join(extras)

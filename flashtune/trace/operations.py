"""Describes written-out attention: what a program does to the scores between its two matmuls."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from ..core.problem import Problem

WRITTEN = "written out"  # in place of a kernel's name


class Operation(NamedTuple):
    """One pass over the scores.

    Its kind is "scale", "bias", "mask", "cast", "softmax", "dropout", "average" (the mean over the heads), or
    "function" for any other, which SDPA could not take over.
    """

    kind: str
    dtype: str  # of its result
    axes: tuple[bool, ...] = ()  # whether a bias or a mask varies with the batch, the head, the query and the key
    is_learned: bool = False
    dropout: float = 0.0


class Recipe(NamedTuple):
    operations: tuple[Operation, ...]
    is_transposed: bool = False  # Q, K and V are views of (batch, positions, heads, dim), which a matmul must copy
    trains: bool = False  # SDPA may then choose another back end, for the forward pass too


def with_features(problem: Problem, recipes: Iterable[Recipe]) -> Problem:
    """The problem with the dropout and the kind of mask that a fused call would need."""
    operations = [operation for recipe in recipes for operation in recipe.operations]
    by_query = [operation.axes[2] for operation in operations if operation.axes]
    dropout = max((operation.dropout for operation in operations), default=0.0)
    return replace(problem, mask="dense" if any(by_query) else "keys" if by_query else "none", dropout=dropout)


def scores_bytes(problem: Problem) -> int:
    return problem.batch * problem.heads * problem.queries * problem.keys * problem.item_bytes

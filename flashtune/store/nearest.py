"""Nearest-neighbour search among the stored problems, with k-d trees that are split only where a search goes."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from math import log2

from ..core.problem import Problem

# Past this distance, an entry says less about a problem than the default does.
FARTHEST = 8.0

Coordinates = tuple[float, ...]


def _coordinates(problem: Problem) -> Coordinates:
    """What decides the best config: the length of the inner loop, the number of tiles, and the sharing of K and V.

    Distance is the sum of the differences, so a factor of two in length counts 1.
    """
    keys = problem.keys if problem.window[0] < 0 else min(problem.keys, 2 * problem.window[0] + 1)
    if problem.pass_ == "decode":
        rows = max(problem.queries * problem.group, 16)
        sizes = problem.batch * problem.kv_heads * keys, problem.kv_heads**0.5, rows**2, problem.batch**0.25
    else:
        heads = problem.kv_heads if problem.pass_ == "backward" else problem.heads
        rows = min(problem.batch * heads * problem.queries, 2**17)  # past many waves of tiles, more change nothing
        sizes = keys, rows, min(problem.queries, 256), problem.group**0.25
    return tuple(log2(max(size, 1)) for size in sizes)


def _feature_distance(a: Problem, b: Problem) -> float:
    features = set(a.features) ^ set(b.features)
    causal = 1.5 * ("causal" in features and a.pass_ != "decode")
    masks = 2.0 * (a.fingerprint != b.fingerprint) + (a.block_size != b.block_size)
    return causal + masks + 0.5 * len(features) + (a.dtype != b.dtype) + 0.25 * (a.head_dim != b.head_dim)


class _Box:
    """A node of a k-d tree: numbered points, and their bounds on each axis."""

    def __init__(self, points: list[tuple[Coordinates, int]]) -> None:
        self.points = points
        self.first = min(number for _, number in points)
        self._bounds = [(min(axis), max(axis)) for axis in zip(*(point for point, _ in points), strict=True)]

    def distance(self, point: Coordinates) -> float:
        """No point in the box is nearer than this."""
        return sum(max(low - x, x - high, 0.0) for x, (low, high) in zip(point, self._bounds, strict=True))

    @cached_property
    def halves(self) -> tuple["_Box", "_Box"]:
        widths = [high - low for low, high in self._bounds]
        axis, middle = widths.index(max(widths)), len(self.points) // 2
        points = sorted(self.points, key=lambda numbered: numbered[0][axis])
        return _Box(points[:middle]), _Box(points[middle:])


class Neighbours:
    """Problems that differ only in their sizes share a tree."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self._problems = problems
        self._equal: dict[Problem, list[int]] = defaultdict(list)
        trees = defaultdict(list)
        for number, problem in enumerate(problems):
            self._equal[problem].append(number)
            kind = problem.features, problem.dtype, problem.head_dim, problem.fingerprint, problem.block_size
            trees[kind].append((_coordinates(problem), number))
        self._roots = [_Box(points) for points in trees.values()]

    def around(self, problem: Problem) -> Iterator[int]:
        """Indices of the problems within `FARTHEST`: equal ones, then the nearest first. Ties keep their order."""
        yield from self._equal.get(problem, ())
        point = _coordinates(problem)
        frontier: list[tuple[float, int, float, _Box]] = []

        def visit(box: _Box, feature_distance: float) -> None:
            if (least := box.distance(point) + feature_distance) <= FARTHEST:
                heapq.heappush(frontier, (least, box.first, feature_distance, box))

        for root in self._roots:
            visit(root, _feature_distance(problem, self._problems[root.first]))
        while frontier:
            _, number, feature_distance, box = heapq.heappop(frontier)
            if len(box.points) > 1:
                for half in box.halves:
                    visit(half, feature_distance)
            elif self._problems[number] != problem:
                yield number

"""A problem's `score_mod` and `mask_mod` as PyTorch code, with stand-ins for the tensors and blocks that they had."""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.problem import Problem
from ..cpu.formula import places
from ..formulas.graph import ARGUMENTS, CASTS, COMPARISONS, Node, in_order, loads_of
from ..formulas.ranges import STAND_IN_INTEGERS, ranges_of
from ..formulas.text import parse

Mod = Callable[..., Any]
Reader = Callable[[Mapping[str, Tensor]], Mod]  # gives the function that reads these tensors

_RUNS = STAND_IN_INTEGERS[1] + 1  # of equal integers in a stand-in, as of the documents in a packed batch
_DENSITY_ERROR = 1.25
_OPERATORS = {op: op for op in ("add", "sub", "mul", "pow", "neg", *COMPARISONS)} | {
    "div": "truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "bitwise_and": "and_",
    "bitwise_or": "or_",
    "bitwise_xor": "xor",
    "bitwise_left_shift": "lshift",
    "bitwise_right_shift": "rshift",
}
_CALLS: dict[str, Mod] = {op: getattr(operator, name) for op, name in _OPERATORS.items()} | {
    "trunc_divide": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "detach": lambda x: x.detach(),
}


class Functions(NamedTuple):
    score_mod: Reader | None = None
    mask_mod: Reader | None = None


def functions_of(problem: Problem) -> Functions:
    texts = {role: getattr(problem, role) for role in Functions._fields}
    return Functions(*(partial(_replayed, problem, role) if text else None for role, text in texts.items()))


def _replayed(problem: Problem, role: str, tensors: Mapping[str, Tensor]) -> Mod:
    """It calls what the user's function called, so flashtune traces the same formula, and a peer compiles the like."""
    nodes, names = in_order(parse(getattr(problem, role))), list(ARGUMENTS)[role == "mask_mod" :]
    ranges = ranges_of(nodes, problem.last_positions)

    def step(node: Node) -> Mod:
        """It takes the function's arguments, and then the values of the node's inputs."""
        if node.op == "argument":
            place = names.index(node.value)
            return lambda given: given[place]
        if node.is_literal:
            value = node.value
            return lambda given: value
        if node.op == "load":
            tensor = tensors[f"{role}_{node.value[0]}"]
            spans = zip((ranges[index] for index in node.inputs), tensor.shape, strict=True)
            return partial(_load, tensor, all(-size <= low and high < size for (low, high), size in spans))
        if node.op in CASTS:
            return partial(_cast, getattr(torch, node.op))
        call = _CALLS.get(node.op) or getattr(torch, node.op)
        if node.op in ("minimum", "maximum") and any(one.is_literal for one in node.inputs):
            bound, first = "max" if node.op == "minimum" else "min", int(node.inputs[0].is_literal)
            return lambda given, *pair: pair[first].clamp(**{bound: pair[1 - first]})
        if node.op not in _OPERATORS and node.inputs[0].is_literal:  # PyTorch's functions take no number first
            dtype = getattr(torch, node.inputs[0].dtype)
            return lambda given, number, *rest: call(_cast(dtype, given, number), *rest)
        return lambda given, *operands: call(*operands)

    steps = [(step(node), [nodes.index(one) for one in node.inputs]) for node in nodes]

    def run(*given: Any) -> Any:
        values: list[Any] = []
        for call, inputs in steps:
            values.append(call(given, *[values[n] for n in inputs]))
        return values[-1] if not isinstance(values[-1], bool) else _cast(torch.bool, given, values[-1])

    if role == "mask_mod":  # PyTorch counts a function's parameters
        return lambda batch, head, query, key: run(batch, head, query, key)
    return lambda score, batch, head, query, key: run(score, batch, head, query, key)


def _cast(dtype: torch.dtype, given: Any, value: Any) -> Any:
    value = given[-1].new_full((), value, dtype=dtype) if isinstance(value, (int, float)) else value.to(dtype)
    return _widened(given, value)


def _widened(given: Any, value: Tensor) -> Tensor:
    """A formula names each rounding to 16 bits, so PyTorch must add none of its own."""
    return value.to(given[-1].float()) if value.dtype in (torch.float16, torch.bfloat16) else value


def _load(tensor: Tensor, is_in_range: bool, given: Any, *indices: Any) -> Any:
    is_traced = not isinstance(given[-1], Tensor) or given[-1].is_meta  # flashtune's placeholders hold no data
    if not is_in_range and not is_traced:  # its kernels do this by themselves, for the positions that are hidden
        indices = places(tensor, [_cast(torch.int64, given, index) for index in indices])
    return _widened(given, tensor[indices] if indices else tensor)


def stand_in(problem: Problem, shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """For a captured tensor. Floats are positive, so that they may divide a score or be under a logarithm."""
    uniform = torch.rand(shape, generator=generator, device=generator.device)
    if dtype == torch.bool:
        return uniform < (problem.density if len(shape) > 1 and any(problem.block_size) else 0.9)
    return (uniform + 0.5).to(dtype) if dtype.is_floating_point else (uniform.sort().values * _RUNS).to(dtype)


def block_lists(problem: Problem, mask_mod: Mod, like: Tensor) -> dict[str, Tensor]:
    """A BlockMask's tensors. `like` has the shape and the device of its indices.

    If stand-ins give the mask another density than the problem's, the blocks are the nearest to the diagonal instead.
    """
    shows, hides = _scanned(problem, mask_mod, like)
    error = float(shows.float().mean() + 0.01) / (problem.density + 0.01)
    is_made_up = problem.density < 1 and problem.mask_mod and loads_of(parse(problem.mask_mod))
    if is_made_up and not 1 / _DENSITY_ERROR < error < _DENSITY_ERROR:
        rows, columns = ((torch.arange(size, device=like.device) + 0.5) / size for size in like.shape[2:])
        ranks = (columns - rows[:, None]).abs().argsort().argsort().expand_as(like)
        shows, hides = ranks < max(round(problem.density * len(columns)), 1), ranks == 0
    found = {}
    for prefix, listed in (("", shows & hides), ("full_", shows & ~hides)):
        found[f"{prefix}kv_num_blocks"] = listed.sum(-1, dtype=torch.int32)
        found[f"{prefix}kv_indices"] = listed.int().argsort(descending=True, stable=True).int()
    return found


def _scanned(problem: Problem, mask_mod: Mod, like: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each block shows any score, and whether it hides any. It takes a row of blocks at a time."""
    (block_q, block_k), where = map(min, problem.block_size, (problem.queries, problem.keys)), like.device
    batch, head, key = (torch.arange(size, device=where) for size in (*like.shape[:2], like.shape[3] * block_k))
    key, found = key.clamp(max=problem.keys - 1), []
    for query in torch.arange(problem.queries, device=where).split(block_q):
        visible = mask_mod(batch[:, None, None, None], head[:, None, None], query[:, None], key)
        cells = visible.expand(*like.shape[:2], len(query), len(key)).unflatten(3, (-1, block_k))
        found.append(torch.stack([cells.any(4).any(2), ~cells.all(4).all(2)]))
    shows, hides = torch.stack(found, 3)
    return shows, hides


def listed_scores(problem: Problem, tensors: Mapping[str, Tensor], prefix: str, rows: Tensor, keys: Tensor) -> Tensor:
    """Whether the scores of some queries lie in the partial, or else the full, blocks of `block_lists`."""
    counts, indices = tensors[f"{prefix}kv_num_blocks"], tensors[f"{prefix}kv_indices"]
    listed = indices.argsort() < counts[..., None]
    return listed[:, :, rows // problem.block_size[0]][..., keys // problem.block_size[1]]

"""A user's `score_mod` or `mask_mod` as a kernel argument: generated code, and the values that it reads."""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashtune.compiler.lowering import PARAMETERS, lower
from flashtune.core.call import Call
from flashtune.core.plan import Constant, padded_dim
from flashtune.formulas.faults import checked
from flashtune.formulas.graph import MOST_TENSORS, Node

from . import pointwise

# Positions are taken to reach this far at least, so that no usual length changes the code.
_FAR = 2**24


class Code(tl.core.base_value):
    """A jitted function that can lie in a tuple. Assigning the tuple would make a bare one a number."""

    def __init__(self, name: str, function: Any) -> None:
        self.name, self.run = name, tl.constexpr(function)

    @property
    def value(self) -> "Code":
        """Triton wraps a `Code` in a constexpr at some times and not at others. This lets `.value` work on both."""
        return self

    @property
    def type(self) -> Any:
        return tl.core.constexpr_type(self)

    def _flatten_ir(self, handles: list[Any]) -> None:
        pass

    def _set_name(self, builder: Any, name: str) -> None:
        pass

    def __repr__(self) -> str:
        return self.name


class UserFunction(NamedTuple):
    code: tl.constexpr
    reads: tuple[Any, ...] | None  # its run-time numbers, and the addresses, sizes and strides of its tensors


@functools.cache
def _jitted(body: str) -> Code:
    """Triton reads a function's source from its file, for which `linecache` stands in."""
    name = f"user_function_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source, file = f"def {name}({', '.join(PARAMETERS)}):\n    {body}\n", f"<{name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace = dict(vars(pointwise))
    exec(compile(source, file, "exec"), namespace)
    return Code(name, triton.jit(namespace[name]))


def function_argument(call: Call, role: str, results: Sequence[Node], loads: Sequence[Node] = ()) -> UserFunction:
    """`role` is "score_mod" or "mask_mod". The function returns what `lower` says.

    Without `loads`, the first of `results` is the user's own, and what `checked` makes of it takes its place.
    """
    problem = call.problem
    tensors = {n: call.views[f"{role}_{n}"] for n in range(MOST_TENSORS) if f"{role}_{n}" in call.views}
    if not loads:
        shapes = {n: view.shape for n, view in tensors.items()}
        results = [*checked(results[0], shapes, problem.last_positions), *results[1:]]
    largest = padded_dim(2 * max(problem.batch, problem.heads, problem.queries, problem.keys), _FAR)
    body, values = lower(results, tensors, largest, problem.dtype == "float32", loads)
    return UserFunction(Constant(_jitted("\n    ".join(body))), values or None)


@triton.jit
def run_function(
    function: UserFunction,
    score: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    distance: tl.tensor | None = None,
) -> tl.tuple:
    """Calls the generated code. `distance` is query - key, if the caller can compute that more cheaply."""
    apart = query - key if distance is None else distance
    return function.code.value.run(score, batch, head, query, key, apart, function.reads)

"""Puts the recorder around PyTorch's flex_attention, inside the traced process.

Uncompiled, it is a Python function behind a higher-order operator, and that function is wrapped. Inductor makes a
kernel of it that no dispatcher sees, so a graph pass puts an operator before and after it.
"""

import functools
import importlib
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import is_fake

from ..api.flex import WHOLE
from ..api.replay import replay
from ..core.problem import UNKNOWN_FUNCTION, Problem
from ..runtime.describe import block_density
from ..runtime.request import dtype_name
from .recorder import Readers, Recorder, never_raises

# By operator: its pass, and the places among its arguments of the score_mod and of the BlockMask's tuple.
_OPERATORS = {"flex_attention": ("forward", 3, 4), "flex_attention_backward": ("backward", 7, 9)}
_COUNTS, _FULL_COUNTS = 2, 4  # places in that tuple, which ends in the block size and the mask_mod

Functions = tuple[str, str, str, int, int]  # the pass, both formulas and the block size


def _formula(role: str, function: Any, captured: Sequence[Any], device: torch.device) -> str:
    try:
        return replay(function, role, captured, device).text
    except Exception:
        return UNKNOWN_FUNCTION


def _functions(operator: str, args: Any) -> Functions:
    pass_, score_at, mask_at = _OPERATORS[operator]
    (*_, block_q, block_k, mask_mod), device = args[mask_at], args[0].device
    score_tensors, mask_tensors = (*args[mask_at + 3 :], (), ())[:2]
    score = _formula("score_mod", args[score_at], score_tensors, device)
    if block_q == WHOLE:
        return pass_, score, "", 0, 0
    return pass_, score, _formula("mask_mod", mask_mod, mask_tensors, device), int(block_q), int(block_k)


@never_raises
def _start(recorder: Recorder, functions: Functions, qkv: list[Tensor], counts: list[Tensor]) -> ExitStack:
    (pass_, score, mask, block_q, block_k), (q, k, v), watch = functions, qkv, ExitStack()
    sizes = q.shape[0], q.shape[1], k.shape[1], q.shape[2], k.shape[2], q.shape[3], v.shape[3]
    problem = Problem(pass_, dtype_name(q.dtype), *sizes)
    problem = replace(problem, score_mod=score, mask_mod=mask, block_size=(block_q, block_k)).as_dispatched()
    density = functools.partial(block_density, problem, counts) if mask else None
    if q.numel() and k.numel() and not is_fake(q):
        watch.enter_context(recorder.watching(problem, "flex", q.device, Readers(density=density)))
    return watch


def _counts(block_mask: Any) -> list[Any]:
    return [block_mask[place] for place in (_COUNTS, _FULL_COUNTS) if block_mask[place] is not None]


def _uncompiled(recorder: Recorder, operator: str, run: Callable[..., Any], *args: Any) -> Any:
    functions = never_raises(_functions)(operator, args)
    watch = functions and _start(recorder, functions, list(args[:3]), _counts(args[_OPERATORS[operator][2]]))
    with watch or ExitStack():
        return run(*args)


def watch_uncompiled(recorder: Recorder) -> None:
    module = importlib.import_module("torch._higher_order_ops.flex_attention")
    for operator in _OPERATORS:
        kernels, key = getattr(module, operator).py_kernels, torch.DispatchKey.CompositeExplicitAutograd
        kernels[key] = functools.partial(_uncompiled, recorder, operator, kernels[key])


def _mark(graph: fx.Graph, node: fx.Node) -> None:
    """The kernel reads what `begin` returns, and `end` claims to write it. So no scheduler drops or swaps them."""

    def value_of(one: fx.Node) -> Any:
        return getattr(graph.owning_module, str(one.target)) if one.op == "get_attr" else one.meta["val"]

    operator, operators = node.target.__name__, torch.ops.flashtune_trace  # type: ignore[union-attr]
    functions, place = _functions(operator, fx.map_arg(node.args, value_of)), _OPERATORS[operator][2]
    block_mask: Any = list(node.args[place])  # type: ignore[arg-type]
    result = next(iter(node.users))
    with graph.inserting_before(node):
        arguments = json.dumps(functions), list(node.args[:3]), _counts(block_mask)
        counts = graph.call_function(operators.begin.default, arguments)
    with graph.inserting_after(result):
        graph.call_function(operators.end.default, (counts, result)).meta["val"] = None
    given = block_mask[_COUNTS].meta["val"]
    with given.fake_mode:
        counts.meta["val"], block_mask[_COUNTS] = given.clone(), counts
    node.update_arg(place, tuple(block_mask))


def watch_compiled(recorder: Recorder) -> Any:
    """Returns the library of its operators, which must be kept."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class MarkFlexAttention(CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            for node in list(graph.nodes):
                if isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.__name__ in _OPERATORS:
                    never_raises(_mark)(graph, node)

        def uuid(self) -> str:
            """It keeps marked graphs apart from others in Inductor's cache."""
            return "flashtune trace"

    watches: dict[int, ExitStack | None] = {}

    def begin(functions: str, qkv: list[Tensor], counts: list[Tensor]) -> Tensor:
        copy = counts[0].clone()
        watches[copy.data_ptr()] = _start(recorder, json.loads(functions), qkv, counts)
        return copy

    def end(counts: Tensor, result: Tensor) -> None:
        (watches.pop(counts.data_ptr(), None) or ExitStack()).close()

    library = torch.library.Library("flashtune_trace", "DEF")
    library.define("begin(str functions, Tensor[] qkv, Tensor[] counts) -> Tensor")
    library.define("end(Tensor(a!) counts, Tensor result) -> ()")
    for kernel, fake in ((begin, lambda _, __, counts: counts[0].clone()), (end, lambda *_: None)):
        library.impl(kernel.__name__, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"flashtune_trace::{kernel.__name__}", fake, lib=library)
    config = importlib.import_module("torch._inductor.config")
    config._config["post_grad_custom_pre_pass"].default = MarkFlexAttention()  # a setting holds for one thread only
    return library

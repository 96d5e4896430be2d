"""Puts the recorder around PyTorch's flex_attention, inside the traced process.

Uncompiled, it is a Python function behind a higher-order operator, and that function is wrapped. Inductor makes a
kernel of it that no dispatcher sees, so a graph pass puts an operator before and after it.
"""

import functools
import importlib
import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import is_fake

from ..core.problem import UNKNOWN_FUNCTION
from ..intercept.flex import PLACES, read, surround
from ..runtime.checks import sizes_of
from ..runtime.describe import block_density
from ..runtime.request import Options
from .recorder import Readers, Watch, never_raises, recorder

_COUNTS = 2  # the place of `kv_num_blocks` in the operator's BlockMask

Functions = tuple[str, str, str, int, int]  # the pass, both formulas and the block size


def _formula(traced: Callable[[], Any] | None) -> str:
    try:
        return traced().text if traced else ""
    except Exception:
        return UNKNOWN_FUNCTION


def _functions(operator: str, args: Any) -> Functions:
    call, pass_ = read(operator, args), "backward" if operator.endswith("backward") else "forward"
    return pass_, _formula(call.score_mod), _formula(call.mask_mod), *call.block_size


@never_raises
def _start(functions: Functions, qkv: list[Tensor], counts: list[Tensor]) -> ExitStack:
    (pass_, score, mask, block_q, block_k), (q, k, v), watch = functions, qkv, ExitStack()
    problem = sizes_of({"q": q, "k": k, "v": v}, Options(sdpa=True)).in_pass(pass_)
    problem = replace(problem, score_mod=score, mask_mod=mask, block_size=(block_q, block_k)).as_dispatched()
    density = functools.partial(block_density, problem, counts) if mask else None
    if q.numel() and k.numel() and not is_fake(q):
        watch.enter_context(Watch(recorder.shape(problem, "flex", q.device), lambda: Readers(density=density)))
    return watch


def _counts(block_mask: Any) -> list[Any]:
    return [counts for counts in block_mask[_COUNTS : _COUNTS + 3 : 2] if counts is not None]


def _uncompiled(operator: str, run: Callable[..., Any], *args: Any) -> Any:
    functions = never_raises(_functions)(operator, args)
    watch = functions and _start(functions, list(args[:3]), _counts(args[PLACES[operator][1]]))
    with watch or ExitStack():
        return run(*args)


def watch_uncompiled(undo: ExitStack) -> None:
    module = importlib.import_module("torch._higher_order_ops.flex_attention")
    for operator in PLACES:
        key, around = torch.DispatchKey.CompositeExplicitAutograd, functools.partial(_uncompiled, operator)
        surround(getattr(module, operator), key, around, undo)


def _mark(graph: fx.Graph, node: fx.Node) -> None:
    """The kernel reads what `begin` returns, and `end` claims to write it. So no scheduler drops or swaps them."""

    def value_of(one: fx.Node) -> Any:
        return getattr(graph.owning_module, str(one.target)) if one.op == "get_attr" else one.meta["val"]

    operator, operators = node.target.__name__, torch.ops.flashtune_trace  # type: ignore[union-attr]
    functions, place = _functions(operator, fx.map_arg(node.args, value_of)), PLACES[operator][1]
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


def watch_compiled() -> Any:
    """Returns the library of its operators, which must be kept."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class MarkFlexAttention(CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            for node in list(graph.nodes):
                if isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.__name__ in PLACES:
                    never_raises(_mark)(graph, node)

        def uuid(self) -> str:
            """It keeps marked graphs apart from others in Inductor's cache."""
            return "flashtune trace"

    watches: dict[int, ExitStack | None] = {}

    def begin(functions: str, qkv: list[Tensor], counts: list[Tensor]) -> Tensor:
        copy = counts[0].clone()
        watches[copy.data_ptr()] = _start(json.loads(functions), qkv, counts)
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

"""Describes a call: a request gives a `Problem`, and a problem and its tensors' layouts give a `Call`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..core.call import Call, View
from ..core.plan import ceil_div
from ..core.problem import DERIVATIVE_PASSES, FP8, LATENT_DIMS, Problem
from ..core.score_terms import MASK
from ..formulas.graph import arguments_of, loads_of
from ..formulas.ranges import natural_shapes
from ..formulas.text import parse
from .checks import check
from .request import (
    BLOCK_LISTS,
    OPERANDS,
    SCORE_TENSORS,
    TOPK_INPUTS,
    Options,
    Tensors,
    dtype_name,
    has_gradient,
    output_dtype,
    stem_of,
)
from .topk import as_rows, check_topk, indexer_result, topk_inputs, topk_of

Layouts = dict[str, View]  # whole buffers, with their axes as the caller has them

_WIDEST_WINDOW = 2**30  # so that a position plus a window size stays within 32 bits
_DEFAULTS = Options()


def problem_of(tensors: Tensors, options: Options, pass_: str | None = None) -> Problem:
    """Checks a request. Without `pass_`, it is routed to the forward or the decode pass."""
    causal = options.causal or options.right == 0
    left, right = (min(max(size, -1), _WIDEST_WINDOW) for size in (options.left, options.right))
    problem = replace(
        check_topk(tensors, options, options.topk) if options.topk else check(tensors, options),
        pass_=pass_ or "forward",
        causal=causal,
        window=(left, -1 if causal else right),
        mask=mask_kind(tensors.get(MASK.argument)),
        deterministic=pass_ == "backward" and options.deterministic,
    )
    if pass_ and not problem.draft:
        return problem
    return problem.routed(not options.training, options.sdpa, _is_invariant(options))


def _is_invariant(options: Options) -> bool:
    return options.deterministic or options.splits > 0


def mask_kind(mask: torch.Tensor | None) -> str:
    if mask is None:
        return "none"
    heads_and_queries = zip(mask.shape[-3:-1], mask.stride()[-3:-1], strict=True)
    return "keys" if all(size == 1 or stride == 0 for size, stride in heads_and_queries) else "dense"


def block_density(problem: Problem, counts: Sequence[torch.Tensor]) -> torch.Tensor:
    """The share of a BlockMask's blocks that are not empty, from its counts of partial and of full ones."""
    rows, columns = map(ceil_div, (problem.queries, problem.keys), problem.block_size)
    return (torch.stack([one[..., :rows].float().mean() for one in counts]).sum() / columns).clamp(0, 1)


def layouts_of(tensors: Tensors) -> Layouts:
    layouts = {
        name: View(name, dtype_name(t.dtype), tuple(t.shape), t.stride(), aligned=t.data_ptr() % 16 == 0)
        for name, t in tensors.items()
    }
    return _with_values_in_keys(layouts) if is_latent_view(tensors) else layouts


def calls_of(tensors: Tensors, options: Options, first_pass: str | None = None) -> list[Call]:
    """The forward or the decode call, or in a serving step both; and the backward call if there can be one."""
    inputs = layouts_of(tensors)
    calls = [call_of(problem_of(tensors, options, first_pass), inputs, options)]
    if rest := decode_call(calls[0]):
        calls.append(rest)
    if calls[0].problem.pass_ == "forward" and has_gradient(tensors, options):
        options = options._replace(deterministic=options.deterministic or torch.are_deterministic_algorithms_enabled())
        calls.append(call_of(problem_of(tensors, options, "backward"), inputs, options))
    return calls


def is_latent_view(tensors: Tensors) -> bool:
    """Whether v is the first 512 columns of k, as in MLA's cache."""
    k, v = tensors.get("k"), tensors.get("v")
    if k is None or v is None or not k.shape or k.shape[-1] not in LATENT_DIMS or v.shape[-1:] != LATENT_DIMS[1:]:
        return False
    return k.data_ptr() == v.data_ptr() and k.stride() == v.stride()


def _with_values_in_keys(layouts: Layouts) -> Layouts:
    return layouts | {"v": layouts["k"]._replace(shape=layouts["v"].shape)}


def input_layouts(problem: Problem, tokens: tuple[int, int] | None = None) -> Layouts:
    """The contiguous inputs of the flash-attn call that poses a problem. `tokens` are a packed batch's Q and K rows."""
    batch, pages = problem.batch, ceil_div(problem.keys, problem.page_size or 1)
    q_rows: tuple[int, ...] = (batch, problem.queries)
    k_rows: tuple[int, ...] = (batch, problem.keys)
    found: dict[str, tuple[str, tuple[int, ...]]] = {}
    if problem.varlen:
        q_rows, k_rows = ((count,) for count in tokens or (batch * problem.queries, batch * problem.keys))
        found["cu_seqlens_q"] = "int32", (batch + 1,)
    suits_a_cache = problem.mask == "none" and not (problem.score_mod or problem.dropout or problem.fp8_queries)
    if problem.varlen and not problem.page_size:
        found["cu_seqlens_k"] = found["cu_seqlens_q"]
    elif problem.page_size or (suits_a_cache and (problem.fp8_cache or problem.pass_ == "decode")):
        found["cache_seqlens"] = "int32", (batch,)
    if problem.draft:
        found["draft_mask"] = "bool", (batch, problem.queries, problem.queries)
    if problem.page_size:
        k_rows, found["block_table"] = (batch * pages, problem.page_size), ("int32", (batch, pages))
    found["q"] = FP8 if problem.fp8_queries else problem.dtype, (*q_rows, problem.heads, problem.head_dim)
    if problem.fp8_queries:
        found["q_descale"] = "float32", (batch, problem.kv_heads)
    for name, dim in (("k", problem.head_dim), ("v", problem.v_dim)):
        found[name] = FP8 if problem.fp8_cache else problem.dtype, (*k_rows, problem.kv_heads, dim)
        if problem.fp8_cache:
            found[f"{name}_descale"] = "float32", (batch, problem.kv_heads)
    for term in problem.score_terms:
        if term is MASK:
            dtype, rows = ("bool", 1) if problem.mask == "keys" else (problem.dtype, problem.queries)
            found[term.argument] = dtype, (batch, 1, rows, problem.keys)
        elif term.axes:
            found[term.argument] = "float32", tuple(getattr(problem, axis) for axis in term.axes if axis != "batch")
    if problem.sinks:
        found["sinks"] = "float32", (problem.heads,)
    if problem.dropout:
        found["seed"] = "int32", (3,)
    found |= topk_inputs(problem) if problem.topk else _of_functions(problem)
    layouts = {name: View.dense(name, dtype, shape) for name, (dtype, shape) in found.items()}
    return _with_values_in_keys(layouts) if (problem.k_is_v if problem.topk else problem.is_latent) else layouts


def _of_functions(problem: Problem) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The dtypes and shapes of the tensors that the problem's functions read, and of its BlockMask."""
    found: dict[str, tuple[str, tuple[int, ...]]] = {}
    for role in ("score_mod", "mask_mod"):
        if text := getattr(problem, role):
            shapes = natural_shapes(parse(text), problem.last_positions)
            found |= {f"{role}_{n}": (dtype, shapes[n]) for n, dtype in (load.value for load in loads_of(parse(text)))}
    if any(problem.block_size):
        read = arguments_of(parse(problem.mask_mod))
        leading = problem.batch if "batch" in read else 1, problem.heads if "head" in read else 1
        shape = *leading, *map(ceil_div, (problem.queries, problem.keys), problem.block_size)
        found |= {name: ("int32", shape[: len(operand.axes)]) for name, operand in BLOCK_LISTS.items()}
    return found


def result_layouts(pass_: str, inputs: Mapping[str, Any], options: Options) -> Layouts:
    """What a pass or an append gives. `inputs` are tensors or layouts, whose sizes may be symbolic."""
    q, dtype = tuple(inputs["q"].shape), output_dtype(inputs["q"].dtype)
    wide = "float64" if dtype == "float64" else "float32"
    per_row = (q[-2], q[0]) if "cu_seqlens_q" in inputs else q[:3] if options.sdpa else (q[0], q[-2], q[1])

    def rows(name: str, shape: tuple[int, ...]) -> View:
        if not options.sdpa:
            return View.dense(name, dtype, tuple(shape))
        order = [1, 2, 3] if options.heads_outer else [2, 1, 3]  # the axes in memory, outermost first
        order.insert(options.batch_place, 0)
        return View.dense(name, dtype, tuple(shape[axis] for axis in order)).permute(*map(order.index, range(4)))

    if pass_ == "append":
        results = [rows("rotated_q", q)] if "rotary_cos" in inputs else []
    elif options.topk and options.topk.picks:
        results = [indexer_result(q, "weights" in inputs, options.topk.picks)]
    elif pass_ in ("backward", "double_backward"):
        # A packed input gets one packed gradient, so that autograd has nothing to concatenate.
        names = "qk" if options.topk and options.topk.is_joint else "qkv"
        results = [rows(f"d_{name}", inputs[name].shape) for name in names if name in inputs]
        if pass_ == "backward":
            results.append(View.dense("delta", wide, per_row))
        if options.mask_gradient:
            mask = inputs["attn_mask"]
            results.append(View.dense("d_attn_mask", dtype_name(mask.dtype), tuple(mask.shape)))
        if options.captured_gradients:
            wanted = (name for bit, name in enumerate(SCORE_TENSORS) if options.captured_gradients >> bit & 1)
            results += [View.dense(f"d_{name}", wide, tuple(inputs[name].shape)) for name in wanted]
    else:
        leading = q[:-1] if "k" in inputs else (*q[:-3], q[-2])
        results = [] if "out" in inputs else [rows("out", (*leading, inputs.get("v", inputs["q"]).shape[-1]))]
        if options.wants_lse or pass_ == "jvp":
            results.append(View.dense("lse", wide, per_row))
        if options.training or pass_ == "jvp":
            results.append(View.dense("statistics", wide, (2, *per_row)))
        if pass_ == "jvp":
            results += [view._replace(buffer=f"t_{view.buffer}") for view in results[:2]]
    return {view.buffer: view for view in results}


def call_of(problem: Problem, inputs: Layouts | None = None, options: Options = _DEFAULTS) -> Call:
    """The call that kernels plan for. It needs no tensors: by default the inputs are those of `input_layouts`."""
    buffers = input_layouts(problem) if inputs is None else inputs
    if problem.topk and not options.topk:
        options = options._replace(topk=topk_of(problem))
    if problem.pass_ in DERIVATIVE_PASSES and "t_q" not in buffers:
        buffers = buffers | {f"t_{n}": buffers[n]._replace(buffer=f"t_{n}") for n in "qkv" if n in buffers}
    if problem.pass_ in ("backward", "double_backward") and "d_out" not in buffers:
        before = "forward" if problem.pass_ == "backward" else "jvp"
        saved = result_layouts(before, buffers, options._replace(training=True, wants_lse=False))
        buffers = buffers | saved | {"d_out": saved["out"]._replace(buffer="d_out")}
    buffers = buffers | result_layouts("append" if "new_k" in buffers else problem.pass_, buffers, options)
    views: dict[str, View] = {}
    for name, whole in buffers.items():
        views |= _kernel_views(name, whole, buffers, problem, options)
    scale = problem.head_dim**-0.5 if options.scale is None else options.scale
    views = {name: view.without_idle_strides() for name, view in views.items()}
    invariant = _is_invariant(options) and not problem.is_derivative
    return Call(problem, views, scale, options.sdpa, options.appended, options.splits, invariant=invariant)


def decode_call(call: Call) -> Call | None:
    """The decode pass that goes with the forward pass of a serving step."""
    return (
        replace(call, problem=call.problem.decode_part, beside_prefill=True) if call.problem.decoded_queries else None
    )


def _kernel_views(name: str, whole: View, buffers: Layouts, problem: Problem, options: Options) -> dict[str, View]:
    """The views of one buffer, with the names and the axes that `Call` promises."""
    stem = stem_of(name)
    prefix, operand = name.removesuffix(stem), OPERANDS[stem]
    if stem == "statistics":
        return {"row_max": whole.select(0, 0), "log_sum": whole.select(0, 1)}
    if stem in TOPK_INPUTS:
        return {name: as_rows(name, whole)}
    if operand.fit is not None:
        shape = tuple(getattr(problem, axis) for axis in ("batch", *(a for a in operand.axes if a != "batch")))
        if stem == MASK.argument:  # its gradient is summed over the axes that it broadcasts along
            mask = whole.expand((1,) * (4 - len(whole.shape)) + whole.shape if prefix == "d_" else shape)
            return {prefix + "mask": mask.permute(0, 2, 1, 3)}
        return {name: whole.expand(shape)}
    if "dim" not in operand.axes:
        return {name: whole}
    packed = "qkv" if stem == "q" and "k" not in buffers else "kv" if stem == "k" and "v" not in buffers else ""
    parts = {prefix + part: whole.select(-3, index) for index, part in enumerate(packed)} or {name: whole}
    if options.sdpa:
        return {name: view.permute(0, 2, 1, 3) for name, view in parts.items()}
    return {name: view if len(view.shape) == 4 else view.expand((1, *view.shape)) for name, view in parts.items()}

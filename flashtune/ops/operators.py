"""The passes as PyTorch custom ops, for torch.compile, export and anything else that intercepts operators."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..core.score_terms import SCORE_TERMS
from ..runtime import passes, routes
from ..runtime.checks import check
from ..runtime.describe import result_layouts
from ..runtime.request import (
    APPENDED,
    DESCALES,
    FUNCTION_INPUTS,
    INPUTS,
    OPERANDS,
    SCORE_TENSORS,
    WITH_TANGENTS,
    Options,
    Tensors,
    caller_name,
    unknown_subclass,
)

LIBRARY = torch.library.Library("flashtune", "FRAGMENT")

# Saved programs pass these by position, so they never change. Later inputs and score terms follow, with defaults.
_FIXED_TENSORS = (
    "q k v attn_mask sinks alibi_slopes seed cu_seqlens_q cu_seqlens_k cache_seqlens cache_batch_idx cache_leftpad "
    "block_table k_descale v_descale"
).split()
_FIXED_OPTIONS = (
    "float? scale, bool causal, SymInt left, SymInt right, float softcap, float dropout, bool deterministic, "
    "bool wants_lse, SymInt max_seqlen_q, SymInt max_seqlen_k, bool cached, SymInt cache_length, SymInt appended, "
    "SymInt splits, bool sdpa, bool heads_outer, bool training"
).split(", ")
_ADDED_TENSORS = ("q_descale", "draft_mask")
_FUNCTIONS = ["str score_mod", "str mask_mod", "int block_q", "int block_k", *(f"Tensor? {n}" for n in FUNCTION_INPUTS)]
# PyTorch allows an operator 64 arguments, so those with functions leave out what `flex_attention` cannot be given.
_SERVING = ("cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table", *DESCALES, "draft_mask")
_NUMBERS = {term.argument: 0.0 for term in SCORE_TERMS if not term.axes}
_DEFAULTS: dict[str, Any] = Options._field_defaults | _NUMBERS | dict.fromkeys(INPUTS)
_NO_DISPATCH = Tensor.__torch_dispatch__
_options_in = itemgetter(*Options._fields)


def define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Unlike `torch.library.custom_op`, this leaves autograd to us: its formulas do not work under `torch.func`."""
    LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    # The wrapper sets an attribute on what it wraps, which a bound method does not allow.
    LIBRARY.impl(name, torch._disable_dynamo(partial(kernel)), "CompositeExplicitAutograd")
    torch.library.register_fake(f"flashtune::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.flashtune, name).default


def as_returned(names: Sequence[str], results: Tensors, q: Tensor) -> Any:
    """An operator has a fixed number of results, so those that were not wanted are empty."""
    flat = [results[name] if name in results else q.new_empty(0) for name in names]
    return tuple(flat) if len(flat) > 1 else flat[0]


@cache
def _pickers(*classes: type) -> tuple[Any, Any] | None:
    """Functions that pick the tensors and the settings from arguments of these classes, if they are all plain."""
    tensors = [place for place, one in enumerate(classes) if one in (Tensor, torch.nn.Parameter)]
    settings = [place for place, one in enumerate(classes) if one in (bool, int, float, str)]
    is_plain = len(tensors) + len(settings) + classes.count(type(None)) == len(classes)
    return (itemgetter(*tensors), itemgetter(*settings)) if is_plain and len(tensors) > 1 and settings else None


class Operator:
    """One pass. Its parameters are named as the tensors and options of a request."""

    def __init__(
        self, name: str, pass_: str, results: Sequence[str], leading: Sequence[str] = (), trailing: Sequence[str] = ()
    ) -> None:
        self.pass_, self.results = pass_, results
        flex = "str score_mod" in trailing
        inputs = [n for n in INPUTS if not (flex and n in _SERVING)]
        fixed = [n for n in _FIXED_TENSORS if n in inputs]
        self.written = ("k", "v") if pass_ == "append" else ()
        declared = [f"Tensor({n}!) {n}" if n in self.written else f"Tensor? {n}" for n in (*leading, *fixed)]
        declared += [*_FIXED_OPTIONS, *trailing]
        declared += [f"Tensor? {n}=None" for n in _ADDED_TENSORS if n in inputs] + ["int batch_place=0"]
        declared += [f"Tensor? {n}=None" for n in inputs if n not in (*fixed, *_ADDED_TENSORS)]
        declared += [f"float {n}=0.0" for n in _NUMBERS if f"float {n}" not in _FIXED_OPTIONS]
        schema = f"({', '.join(declared)}) -> ({', '.join(['Tensor'] * len(results))})"
        self.overload = define(name, schema, self._kernel, self.fake)
        self.parameters = [parameter.name for parameter in self.overload._schema.arguments]
        self.inputs = [name for name in self.parameters if name in OPERANDS or name in leading]
        if not self.written:
            self._dispatch, self.overload._op = self.overload._op, self._shortcut

    def __call__(self, tensors: Tensors, options: Options) -> Tensors:
        # A compiled graph does not say when it is in forward mode, so it must not take `_shortcut` there.
        function = self.overload if forward_ad._current_level < 0 else self.overload.overloadpacket
        returned = function(*self.flatten(tensors, options))
        return dict(zip(self.results, returned if len(self.results) > 1 else [returned], strict=True))

    def flatten(self, tensors: Tensors, options: Options) -> list[Any]:
        named = {**tensors, **_NUMBERS, **dict(options.score_numbers)}
        return [getattr(options, name) if name in Options._fields else named.get(name) for name in self.parameters]

    def unflatten(self, arguments: Sequence[Any]) -> tuple[Tensors, Options]:
        named = _DEFAULTS.copy()  # PyTorch leaves out trailing defaults
        named.update(zip(self.parameters, arguments, strict=False))
        named["score_numbers"] = tuple([(name, named[name]) for name in _NUMBERS if named[name]])
        tensors = {name: named[name] for name in self.inputs if named[name] is not None}
        return tensors, Options._make(_options_in(named))

    @routes.hidden_from_dynamo
    def _shortcut(self, *arguments: Any, **named: Any) -> Any:
        """A compiled graph calls the operator at every step. When nothing else must see it, it skips the dispatcher."""
        if named and [*named] == self.parameters[len(arguments) : len(arguments) + len(named)]:
            arguments, named = (*arguments, *named.values()), {}  # Inductor names those that have a default
        pickers = None if named or torch._C._is_torch_function_mode_enabled() else _pickers(*map(type, arguments))
        if pickers is None:
            return self._dispatch(*arguments, **named)
        inputs, key = pickers[0](arguments), (self, pickers, pickers[1](arguments))
        if route := routes.recall(key, inputs):
            return route(*inputs)
        if not routes.is_plain(inputs) or (torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs)):
            return self._dispatch(*arguments)
        bound, q = passes.Bound(self.pass_, *self.unflatten(arguments)), arguments[self.parameters.index("q")]
        unwanted = [name for name in self.results if name not in bound.results]
        pick, blanks = itemgetter(*map([*bound.results, *unwanted].index, self.results)), [((0,), (1,), q.dtype)]
        blanks *= len(unwanted)
        unused = partial(passes.allocate, blanks, bound.device)
        return routes.remember(key, inputs, lambda *given: pick(bound.run(*given) + unused()))(*inputs)

    def _kernel(self, *arguments: Any) -> Any:
        tensors, options = self.unflatten(arguments)
        for name, tensor in tensors.items():
            if type(tensor).__torch_dispatch__ is not _NO_DISPATCH:  # a subclass passed itself on, still wrapped
                raise unknown_subclass(caller_name(name, tensors, options), tensor)
        for name in self.written:
            torch.autograd.graph.increment_version(tensors[name])
        return as_returned(self.results, getattr(passes, self.pass_)(tensors, options), tensors["q"])

    def fake(self, *arguments: Any) -> Any:
        tensors, options = self.unflatten(arguments)
        check(tensors, options)
        q, layouts = tensors["q"], result_layouts(self.pass_, tensors, options)
        blank = {n: q.new_empty_strided(v.shape, v.strides, dtype=getattr(torch, v.dtype)) for n, v in layouts.items()}
        return as_returned(self.results, blank, q)


ATTENTION = Operator("attention", "forward", ("out", "lse", "statistics"))
_BACKWARD_INPUTS, _GRADIENTS = ("d_out", "d_lse", "out", "statistics"), ("d_q", "d_k", "d_v", "d_attn_mask", "delta")
BACKWARD = Operator("attention_backward", "backward", _GRADIENTS, _BACKWARD_INPUTS, ["bool mask_gradient"])
TANGENTS, _OUT_TANGENTS = tuple(f"t_{name}" for name in WITH_TANGENTS), ("t_out", "t_lse")
JVP = Operator("attention_jvp", "jvp", (*ATTENTION.results, *_OUT_TANGENTS), TANGENTS)
DOUBLE_BACKWARD = Operator(
    "attention_double_backward",
    "double_backward",
    _GRADIENTS[:-1],
    (*_BACKWARD_INPUTS, *TANGENTS, *_OUT_TANGENTS),
    ["bool mask_gradient"],
)
APPEND = Operator("append", "append", ["rotated_q"], list(APPENDED), ["bool interleaved"])
# Calls with a score_mod or a mask_mod have their own, so that the others do not pay for twenty more arguments.
FLEX_ATTENTION = Operator("flex_attention", "forward", ATTENTION.results, (), _FUNCTIONS)
FLEX_BACKWARD = Operator(
    "flex_attention_backward",
    "backward",
    (*_GRADIENTS, *(f"d_{name}" for name in SCORE_TENSORS)),
    _BACKWARD_INPUTS,
    [*_FUNCTIONS, "int captured_gradients"],
)
ATTENTION_PASSES = ATTENTION, BACKWARD, JVP, DOUBLE_BACKWARD, FLEX_ATTENTION, FLEX_BACKWARD


def forward(tensors: Tensors, options: Options) -> Tensors:
    return (FLEX_ATTENTION if options.score_mod or options.mask_mod else ATTENTION)(tensors, options)


def backward(tensors: Tensors, options: Options) -> Tensors:
    return (FLEX_BACKWARD if options.score_mod or options.mask_mod else BACKWARD)(tensors, options)

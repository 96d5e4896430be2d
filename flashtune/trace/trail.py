"""Follows the scores of written-out attention from one matmul to the next, and notes what is done to them.

A dispatch mode or a function mode would make PyTorch choose other kernels. So this uses a dispatch key that nothing
else does, switched on for one thread and a few operators.
"""

import functools
import threading
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..intercept.dispatcher import register
from ..runtime import routes
from ..runtime.request import dtype_name
from .operations import Operation
from .recorder import never_raises

_KEY = "TESTING_ONLY_GenericMode"
_MOST_OPERATORS = 48  # between the two matmuls, with those that make a bias
# The operators that are followed, by their kind. A copy, or the subtraction of each row's maximum, counts as a scale:
# it costs about the same, and SDPA needs none of them.
_FOLLOWED = {
    "scale": "mul.Tensor mul_.Tensor div.Tensor div_.Tensor sub.Tensor sub_.Tensor clone.default",
    "bias": "add.Tensor add_.Tensor",
    "mask": "masked_fill.Scalar masked_fill_.Scalar masked_fill.Tensor masked_fill_.Tensor where.self",
    "cast": "_to_copy.default",
    "softmax": "softmax.int",
    "dropout": "dropout.default dropout_.default",
    "function": "tanh.default tanh_.default clamp.default clamp_.default maximum.default",
    "matmul": "matmul.default bmm.default einsum.default",
}
_thread = threading.local()


class Trail:
    def __init__(self, scores: Tensor, bias: Tensor | None) -> None:
        """`bias` is what the first matmul has added already."""
        self.operations: list[Operation] = []
        self.masks: list[Tensor] = []  # as SDPA would take them
        self.operands: list[int] = []  # the addresses of the other tensors of the last operator on the scores
        self.operators_left, self._size, self._addresses = _MOST_OPERATORS, scores.numel(), {scores.data_ptr()}
        if bias is not None:
            self._note_mask("bias", bias, scores)

    def _are_scores(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.numel() == self._size and value.data_ptr() in self._addresses

    @never_raises
    def before(self, kind: str, args: Any) -> list[Tensor] | None:
        """The operator's other tensors, or None if it does not take the scores."""
        if kind == "softmax" and args[0].numel() == self._size and not self._are_scores(args[0]):
            self._note(Operation("function", dtype_name(args[0].dtype)), args[0])  # one that is not followed
        tensors = [value for value in tree_leaves(args) if isinstance(value, Tensor)]
        others = [tensor for tensor in tensors if not self._are_scores(tensor)]
        if len(others) == len(tensors):
            return None
        self.operands = [other.data_ptr() for other in others]
        return [other for other in others if other.numel() > 1]

    @never_raises
    def after(self, kind: str, args: Any, others: list[Tensor], result: Tensor) -> None:
        if result.numel() != self._size or not result.is_floating_point() or kind == "matmul":
            return
        if kind == "mask":  # masked_fill(scores, hidden, _), where(hidden, _, scores), or where(shown, scores, _)
            self._note_mask(kind, others[0] if self._are_scores(args[1]) else ~others[0], result)
        elif kind == "bias" and others:
            self._note_mask(kind, others[0], result)
        elif kind != "dropout":
            self._note(Operation("scale" if kind == "bias" else kind, dtype_name(result.dtype)), result)
        elif args[1] and args[2]:  # its probability, and whether this is training
            self._note(Operation(kind, dtype_name(result.dtype), dropout=args[1]), result)

    def _note(self, operation: Operation, scores: Tensor) -> None:
        self.operations.append(operation)
        self._addresses.add(scores.data_ptr())

    def _note_mask(self, kind: str, mask: Tensor, scores: Tensor) -> None:
        strides = mask.detach().expand(scores.shape).stride()
        *leading, queries, keys = (size > 1 and stride > 0 for size, stride in zip(scores.shape, strides, strict=True))
        axes = any(leading[:-1] or leading), any(leading[-1:]), queries, keys
        self._note(Operation(kind, dtype_name(scores.dtype), axes, mask.requires_grad), scores)
        self.masks.append(mask)


def _switch(is_on: bool) -> None:
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, is_on)


def _follow(kind: str, operator: Any, args: Any, kwargs: Any) -> Any:
    """The key is off meanwhile, so the operators that this one is made of are not seen."""
    _switch(False)
    if (trail := current()) is None or not (trail.operators_left and routes.is_plain(())):
        end()
        return operator(*args, **kwargs)
    trail.operators_left -= 1
    others = trail.before(kind, args)
    try:
        result = operator(*args, **kwargs)
    except BaseException:
        end()
        raise
    if current() is trail:
        if others is not None:
            trail.after(kind, args, others, result)
        _switch(True)
    return result


def _hook(kind: str, operator: Any, undo: ExitStack) -> None:
    register(operator, lambda *args, **kwargs: _follow(kind, operator, args, kwargs), _KEY, undo)


@functools.cache
def _hooks() -> ExitStack:
    """They stay for good, and cost nothing while the key is off."""
    undo, others = ExitStack(), torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY)
    undo.callback(others._destroy)
    for kind, names in _FOLLOWED.items():
        for name in names.split():
            _hook(kind, attrgetter(name)(torch.ops.aten), undo)
    return undo


def begin(scores: Tensor, bias: Tensor | None) -> None:
    _hooks()
    _thread.trail = Trail(scores, bias)
    _switch(True)


def current() -> Trail | None:
    return vars(_thread).get("trail")


def end() -> Trail | None:
    if trail := vars(_thread).pop("trail", None):
        _switch(False)
    return trail

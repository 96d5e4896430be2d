"""Finds attention that a program writes out: a matmul, a softmax over its result, and a matmul with that.

Softmax is always hooked. The matmuls' nets come down in a program where they catch no attention, and go up again when
a new line takes a softmax. Calls are only counted here; replay.py times them once the program has ended.
"""

import functools
import math
import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.problem import Problem
from ..intercept.dispatcher import Arguments, register, surround
from ..runtime import routes
from ..runtime.request import dtype_name
from . import trail
from .net import KEY, Net
from .operations import WRITTEN, Operation, Recipe
from .readers import mask_reader
from .recorder import Readers, Shape, Watch, before_backward, never_raises, recorder
from .sites import calling_instruction, is_under_jit_trace, multi_head_arguments

aten = torch.ops.aten
_IDLE_MATMULS = 128  # after so many with no attention among them, a net is taken down
_MOST_TRAILS = 6  # of one size of scores; layers may differ, as Swin's plain and shifted ones do
_FEWEST_TOKENS = 17  # With fewer, a router may well have as many experts as tokens.
_KEY_PADDING = 1  # a `mask_type`


class _Product(NamedTuple):
    """A recent matmul, whose result may be scores."""

    net: Net
    matrices: int
    rows: int
    columns: int
    depth: int
    dtype: torch.dtype
    is_weight: tuple[bool, bool]  # whether the left and the right operand is a parameter
    is_shared: tuple[bool, bool]  # whether it is one matrix for the whole batch
    instruction: Any  # that made it, if the next call from there would have the shape of a second matmul

    @property
    def size_class(self) -> tuple[int, ...]:
        return self.matrices, self.rows.bit_length(), self.columns.bit_length(), self.depth, torch.is_grad_enabled()


class _Weights(NamedTuple):
    """The result of a softmax over a product."""

    product: _Product
    shape: tuple[int, ...]
    axis: int

    @property
    def keys(self) -> int:
        return self.shape[self.axis]

    @property
    def queries(self) -> int:
        return self.product.rows * self.product.columns // self.keys


class _Thread(threading.local):
    def __init__(self) -> None:
        self.products: deque[_Product] = deque(maxlen=4)  # Relative positions add matmuls of their own.
        self.weights: _Weights | None = None


_thread = _Thread()
_trails_left: Counter[tuple[int, ...]] = Counter()  # by the size classes of products that have proved to be scores
_softmaxes_met: set[tuple[Any, int]] = set()


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and not (tensor.is_nested or tensor.is_meta)


def _is_weight(tensor: Tensor) -> bool:
    return type(tensor) is torch.nn.Parameter or type(tensor._base) is torch.nn.Parameter


def _hook(see: Callable[..., Any], operator: Any, undo: ExitStack) -> None:
    """`see` gets the result and the arguments of each call that succeeds, but for those that compute gradients."""

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = operator.redispatch(keys.remove(KEY), *args, **kwargs)
        if (torch.is_grad_enabled() or torch._C._current_graph_task_id() < 0) and _is_dense(result):
            see(result, *args, **kwargs)
        elif operator is aten.mm.default:  # A linear layer with a bias has none in its forward pass, but two here.
            _single.count_down()
        return result

    register(operator, kernel, KEY.name, undo, with_keyset=True)


@never_raises
def _see_matmul(result: Tensor, *operands: Tensor, beta: float = 1, alpha: float = 1) -> None:
    *bias, left, right = operands
    net, (*batch, rows, columns), depth = _batched if result.ndim == 3 else _single, result.shape, left.shape[-1]
    count, weights = batch[0] if batch else 1, _thread.weights
    instruction = calling_instruction() if depth in (rows, columns) else None
    if weights and weights.keys == depth and weights.product.matrices == count and weights.queries in (rows, columns):
        _thread.weights = None
        if instruction is None or instruction != weights.product.instruction:
            return _found(weights, *((left, right, columns) if rows == weights.queries else (right, left, rows)))
    is_weight = _is_weight(left), _is_weight(right)
    is_shared = count == 1 or not left.stride(0), count == 1 or not right.stride(0)
    product = _Product(net, count, rows, columns, depth, left.dtype, is_weight, is_shared, instruction)
    _thread.products.append(product)
    net.count_down()
    if _trails_left[product.size_class] > 0 and not trail.current() and _may_follow(operands):
        _trails_left[product.size_class] -= 1
        trail.begin(result, bias[0] if bias and beta else None)


def _may_follow(operands: tuple[Tensor, ...]) -> bool:
    return routes.is_plain(operands) and not is_under_jit_trace()


@never_raises
def _see_softmax(result: Tensor, _: Tensor, axis: int, *__: Any) -> None:
    shape, size = result.shape, result.numel()
    is_square = len(shape) == 2 and shape[0] == shape[1]
    if not size or (len(shape) < 3 and not is_square) or (instruction := calling_instruction()) is None:
        return
    if instruction not in _softmaxes_met:
        _softmaxes_met.add(instruction)
        (_single if is_square else _batched).put_up(_IDLE_MATMULS)
    scores = [product for product in _thread.products if _are_scores(product, size, shape[axis])]
    _thread.products.clear()
    _thread.weights = _Weights(scores[0], shape, axis % len(shape)) if scores else None


def _are_scores(product: _Product, size: int, keys: int) -> bool:
    """A router's or a classifier's "keys" are weights: parameters, or at least the same for the whole batch."""
    if product.matrices * product.rows * product.columns != size or keys not in (product.rows, product.columns):
        return False
    side = keys == product.columns
    attends_to_itself = product.rows == product.columns >= _FEWEST_TOKENS
    return not product.is_weight[side] and (attends_to_itself or not product.is_shared[side])


def _found(weights: _Weights, probabilities: Tensor, values: Tensor, v_dim: int) -> None:
    followed, node = trail.end(), probabilities.grad_fn if torch.is_grad_enabled() else None
    forward, backward = _shapes(weights, v_dim, probabilities.device, node is not None)
    _trails_left.setdefault(weights.product.size_class, _MOST_TRAILS)
    if followed and any(operation.kind == "softmax" for operation in followed.operations):
        is_averaged = bool(multi_head_arguments().get("average_attn_weights"))
        operations = *followed.operations, *[Operation("average", followed.operations[-1].dtype)] * is_averaged
        is_copied = values.data_ptr() not in followed.operands
        _count(forward, backward, Recipe(operations, is_copied, node is not None), followed.masks)
    else:
        _count(forward, backward)
    if node is not None:
        node.register_prehook(functools.partial(before_backward, backward, False))


def _count(forward: Shape, backward: Shape | None, recipe: Recipe | None = None, masks: Any = ()) -> None:
    """One mask alone may turn out to be a causal triangle."""
    for shape in (forward, backward) if recipe else ():
        if shape:
            recorder.write("recipe", shape.number, recipe)
    reader = mask_reader(forward.problem, masks[0]) if len(masks) == 1 else None
    with Watch(forward, lambda: Readers(mask=reader)):
        pass


@functools.lru_cache(256)
def _shapes(weights: _Weights, v_dim: int, where: torch.device, trains: bool) -> tuple[Any, Any]:
    """Those of the forward and the backward pass. The scores' own axes tell the heads from the batch."""
    product, shape, queries = weights.product, weights.shape, weights.queries
    product.net.put_up()
    batch = shape[0] if len(shape) > 3 else product.matrices // multi_head_arguments().get("num_heads", 1)
    batch = math.gcd(batch, product.matrices)
    kv_heads = heads = product.matrices // batch
    if len(shape) > 3 and weights.axis == len(shape) - 1 and shape[:-2].numel() % product.matrices == 0:  # type: ignore[attr-defined]
        heads, queries = heads * queries // shape[-2], shape[-2]  # GQA's heads may share one matrix
    sizes = batch, heads, kv_heads, queries, weights.keys, product.depth, v_dim
    problem = Problem("forward", dtype_name(product.dtype), *sizes)
    backward = recorder.shape(problem.in_pass("backward"), WRITTEN, where) if trains else None
    return recorder.shape(problem, WRITTEN, where), backward


def _forget(*_: Any) -> None:
    """`_safe_softmax` is that of SDPA's and flex_attention's math back ends, which are watched as those."""
    _thread.products.clear()
    _thread.weights = None
    trail.end()


def _multi_head(given: Arguments, run: Callable[[], Any]) -> Any:
    """In inference nn.MultiheadAttention is one operator, which writes attention out if it must give the weights."""
    result = run()
    _forget()
    if given["need_weights"] and _is_dense(given["query"]) and given["query"].numel():
        _count_multi_head(given)
    return result


@never_raises
def _count_multi_head(given: Arguments) -> None:
    x, heads, mask = given["query"], given["num_head"], given["mask"]
    dtype, (batch, tokens, width) = dtype_name(x.dtype), x.shape
    problem = Problem("forward", dtype, batch, heads, heads, tokens, tokens, width // heads, width // heads)
    shape: Any = recorder.shape(problem, WRITTEN, x.device)
    operations = [Operation("softmax", dtype)] + [Operation("average", dtype)] * given["average_attn_weights"]
    if mask is not None:
        is_dense = given["mask_type"] != _KEY_PADDING
        operations.insert(0, Operation("mask", dtype, (True, is_dense, is_dense, True)))
    _count(shape, None, Recipe(tuple(operations)) if shape.is_sampled else None)


_batched = Net((aten.bmm.default, aten.baddbmm.default), functools.partial(_hook, _see_matmul))
_single = Net([aten.mm.default], functools.partial(_hook, _see_matmul))


def watch(undo: ExitStack) -> None:
    _hook(_see_softmax, aten._softmax.default, undo)
    _hook(_forget, aten._safe_softmax.default, undo)
    surround(aten._native_multi_head_attention.default, _multi_head, undo)
    for net in (_batched, _single):
        net.put_up(_IDLE_MATMULS)
        undo.callback(net.take_down)
    undo.callback(_shapes.cache_clear)

"""Evaluates a formula with PyTorch, on tensors that broadcast."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..formulas.graph import CASTS, DIVISIONS, FLOATS, ROUNDINGS, Node, before_a_step, in_order, working_float


def places(tensor: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """A negative index counts from the end. One that is still out of range is a fault, and reads the last element."""
    pairs = zip((index.long() for index in indices), tensor.shape, strict=True)
    return tuple(torch.where((index < -size) | (index >= size), size - 1, index % size) for index, size in pairs)


def _operation(node: Node, inputs: list[Tensor], dtype: torch.dtype) -> Tensor:
    """`dtype` is the one to compute in."""
    op = node.op
    if op in CASTS:
        return inputs[0].to(getattr(torch, op))
    if op == "where":
        return torch.where(inputs[0], inputs[1].to(dtype), inputs[2].to(dtype))
    if op == "bitwise_not" or (op in ROUNDINGS and not dtype.is_floating_point):
        return ~inputs[0] if op == "bitwise_not" else inputs[0]
    inputs = [one.to(dtype) for one in inputs]
    if op in DIVISIONS and not dtype.is_floating_point:  # as in the kernels, where a hidden position must not trap
        inputs[1] = torch.where(inputs[1] == 0, 1, inputs[1])
    if op in ("floor_divide", "trunc_divide"):
        return torch.div(inputs[0], inputs[1], rounding_mode=op.removesuffix("_divide"))
    return getattr(torch, op)(*inputs)


def evaluate(
    results: Sequence[Node], arguments: Mapping[str, Tensor], tensors: Mapping[int, Tensor], wide: torch.dtype
) -> dict[Node, Tensor]:
    """The value of each node that `results` need. `wide` is the dtype of the score, and of the results that are floats.

    Beside a float64 score, what is compared or rounded is still computed in its own dtype.
    """
    nodes = in_order(*results)
    values, exact = dict[Node, Tensor](), before_a_step(nodes)
    for node in nodes:
        inputs, is_float = [values[one] for one in node.inputs], node.dtype in FLOATS
        if node.op == "argument":
            value = arguments[node.value]
        elif node.is_literal:
            value = arguments["query"].new_full((), node.value, dtype=torch.float64 if is_float else torch.int64)
        elif node.op == "load":
            tensor = tensors[node.value[0]]
            value = tensor[places(tensor, inputs)] if inputs else tensor
        else:
            given = {values[one].dtype for one in node.inputs if not one.is_literal}
            dtype = getattr(torch, working_float(node) or "int64")
            if dtype == torch.float32 and (node not in exact or wide in given):
                dtype = wide
            value = _operation(node, inputs, dtype)
        values[node] = value if is_float else value.to(getattr(torch, node.dtype))
    return values | {node: values[node].to(wide) for node in results if node.dtype in FLOATS}

"""Evaluates a formula with PyTorch, on tensors that broadcast."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..formulas.graph import CASTS, DIVISIONS, FLOATS, ROUNDINGS, Node, in_order, is_float


def places(tensor: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """A negative index counts from the end. One that is still out of range gives the last element."""
    pairs = zip(indices, tensor.shape, strict=True)
    return tuple(torch.where((index < -size) | (index >= size), size - 1, index.long() % size) for index, size in pairs)


def _operation(node: Node, inputs: list[Tensor], wide: torch.dtype) -> Tensor:
    op, dtype = node.op, wide if is_float(node) else torch.int64
    if op in CASTS:
        return inputs[0].to(wide if op in FLOATS[2:] else getattr(torch, op))
    if op == "where":
        return torch.where(inputs[0], inputs[1].to(dtype), inputs[2].to(dtype))
    if op == "bitwise_not" or (op in ROUNDINGS and not is_float(node)):
        return ~inputs[0] if op == "bitwise_not" else inputs[0]
    inputs = [one.to(dtype) for one in inputs]
    if op in DIVISIONS and not is_float(node):  # as in the kernels, where a hidden position must not trap
        inputs[1] = torch.where(inputs[1] == 0, 1, inputs[1])
    if op in ("floor_divide", "trunc_divide"):
        return torch.div(inputs[0], inputs[1], rounding_mode=op.removesuffix("_divide"))
    return getattr(torch, op)(*inputs)


def evaluate(
    results: Sequence[Node], arguments: Mapping[str, Tensor], tensors: Mapping[int, Tensor], wide: torch.dtype
) -> dict[Node, Tensor]:
    """The value of each node that `results` need. Floating-point values are of dtype `wide`."""
    values: dict[Node, Tensor] = {}
    for node in in_order(*results):
        inputs, dtype = [values[one] for one in node.inputs], wide if node.dtype == "float32" else node.dtype
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        if node.op == "argument":
            value = arguments[node.value]
        elif node.is_literal:
            value = arguments["query"].new_full((), node.value, dtype=dtype)
        elif node.op == "load":
            tensor = tensors[node.value[0]]
            value = tensor[places(tensor, inputs)] if inputs else tensor
        else:
            value = _operation(node, inputs, wide)
        values[node] = value.to(dtype)
    return values

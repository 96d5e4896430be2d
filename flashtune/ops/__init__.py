"""What PyTorch must know: the custom ops, and their rules for autograd, vmap, sharding and counting FLOPs."""

from .._importing import when_imported
from . import autograd, batching, flops, merging, second_order, topk  # noqa: F401 (they register their rules)

when_imported("torch.utils.flop_counter", flops.register)  # importing it would load Triton

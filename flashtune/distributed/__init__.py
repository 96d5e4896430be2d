"""Context parallelism on torch.distributed: each rank holds a shard of one long sequence."""

from ._attention import attention
from ._shards import shard, unshard

__all__ = ["attention", "shard", "unshard"]

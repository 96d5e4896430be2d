"""What a call computes, as the one argument that every main loop takes."""

from typing import NamedTuple

from flashtune.core.call import Call
from flashtune.core.plan import Plan

from .blocks import BlockLists
from .dropout import Dropout, dropout_argument
from .matmul import MmaMode, mma_argument
from .sequences import Batch, batch_argument
from .variant import Variant, variant_argument


class Attention(NamedTuple):
    batch: Batch
    variant: Variant
    dropout: Dropout | None
    mma: MmaMode
    lists: BlockLists | None = None  # the blocks that each tile of one launch visits: see block_lists.py


def attention_argument(call: Call, plan: Plan) -> Attention:
    batch = batch_argument(call, plan)
    return Attention(batch, variant_argument(call, batch.depths), dropout_argument(call), mma_argument(call))

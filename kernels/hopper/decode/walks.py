"""How a role of a Hopper decode kernel walks its splits: that of the items, then that of the sequences' own keys.

In that order, the items' arguments take no registers from the walk that every call makes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common import split_kv
from ...common.sequences import Batch
from ...common.split_kv import Segment, Split, SplitKV, Work
from ..parts.warps import in_every_thread
from .arguments import DecodeArguments


@gluon.jit
def _numbers() -> gl.tensor:
    return gl.arange(0, split_kv.SEQUENCES, in_every_thread(split_kv.SEQUENCES // 32, gl.num_warps()))


@gluon.jit
def find_own_split(splits: SplitKV, batch: Batch) -> tuple[Split, Work]:
    work = split_kv.count_work(splits, batch, _numbers())
    return split_kv.find_split(splits, batch, work, split_kv.own_split(splits), _numbers()), work


@gluon.jit
def shared_blocks(items: DecodeArguments) -> gl.tensor:
    return split_kv.shared_blocks(items.splits, items.attention.batch.cache_size, _numbers())


@gluon.jit
def find_item_split(items: DecodeArguments, shared: gl.tensor, beside: gl.tensor) -> Split:
    return split_kv.find_item_split(items.splits, items.attention.batch, shared, beside, _numbers())


@gluon.jit
def next_segment(arguments: DecodeArguments, split: Split) -> tuple[Segment, Split]:
    return split_kv.next_segment(arguments.splits, arguments.attention.batch, split, _numbers())


@gluon.jit
def next_checked_segment(arguments: DecodeArguments, split: Split) -> tuple[Segment, Split]:
    """The producer checks the pages that it loads. That leaves those of new tokens before the first visible key."""
    splits, batch = arguments.splits, arguments.attention.batch
    segment, split = next_segment(arguments, split)
    if splits.most_queries is None and (batch.window_left is not None or batch.left_pad is not None):
        places = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        segment = split_kv.checked(splits, arguments.kv, batch, segment, segment.first, places)
    return segment, split

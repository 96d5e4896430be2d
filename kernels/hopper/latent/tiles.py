"""What both passes share: the layouts of eight warps, and gathering rows into shared memory with `cp.async`.

A tile in shared memory is a tuple of column chunks: the 512 that are also V, and then any that only K has.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from flashtune.core.problem import LATENT_DIMS

from ...common.gluon_base import Smem, indices, start_copy, sync_warps
from ...common.tensors import Rows, address
from ...portable.topk.query_tiles import SCANNED, Operands, QueryTile, Tiling, find_query_tile, named_keys
from ..parts.tiles import ATOM
from ..parts.warps import uniform
from ..parts.wgmma import MMA_ROWS

WARPS, BLOCK_K, V_DIM = 8, gl.constexpr(64), gl.constexpr(LATENT_DIMS[1])
_OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_BY_LINE = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0]))
_SCAN = gl.constexpr(gl.BlockedLayout([1], [32], [WARPS], [0]))


@gluon.constexpr_function
def shared_layout(columns: int) -> gl.NVMMADistributedLayout:
    """Of a [64, columns] accumulator, each warp group has half the columns."""
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, columns // 2, 16])


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([MMA_ROWS, COLUMNS], gl.float32, shared_layout(COLUMNS))


@gluon.jit
def own_tile(operands: Operands, tiling: Tiling, LAYOUT: gl.constexpr) -> QueryTile:
    """Its rows are those of a matrix in `LAYOUT`."""
    rows = gl.arange(0, MMA_ROWS, gl.SliceLayout(1, LAYOUT))
    return find_query_tile(operands, tiling, gl.program_id(0), rows, gl.arange(0, SCANNED, _SCAN))


@gluon.jit
def allocate(tensor: Rows, STAGES: gl.constexpr) -> gl.tuple:
    DTYPE: gl.constexpr = tensor.base.dtype.element_ty
    chunks = (gl.allocate_shared_memory(DTYPE, [STAGES, MMA_ROWS, V_DIM], _OPERAND),)
    if tensor.dim > V_DIM:
        chunks += (gl.allocate_shared_memory(DTYPE, [STAGES, MMA_ROWS, ATOM], _OPERAND),)  # type: ignore[assignment]
    return chunks


@gluon.jit
def allocate_scores(like: Smem) -> Smem:
    return gl.allocate_shared_memory(like.dtype, [MMA_ROWS, BLOCK_K], _OPERAND)


@gluon.jit
def stage_of(chunks: gl.tuple, stage: gl.tensor) -> gl.tuple:
    return [chunk.index(stage) for chunk in chunks]


@gluon.jit
def unhoisted(chunks: gl.tuple) -> gl.tuple:
    """The only stage, for one turn of a loop. Else ptxas works out every WGMMA's descriptor before it, and spills."""
    return stage_of(chunks, uniform(gl.to_tensor(0)))


@gluon.jit
def _start_copies(chunks: gl.tuple, starts: gl.tensor, wanted: gl.tensor) -> None:
    for n in gl.static_range(len(chunks)):
        columns = gl.arange(0, chunks[n].shape[1], gl.SliceLayout(0, _BY_LINE))
        start_copy(chunks[n], starts[:, None] + n * V_DIM + columns[None, :], wanted[:, None])
    async_copy.commit_group()


@gluon.jit
def start_queries(operands: Operands, tiling: Tiling, tensor: Rows) -> gl.tuple:
    """Starts to copy the tile's rows of Q or dO into new shared memory, which it returns."""
    tile, chunks = own_tile(operands, tiling, _BY_LINE), allocate(tensor, 1)
    starts = address(tensor, tile.span.batch, tile.query, tile.head)
    _start_copies(stage_of(chunks, 0), starts, tile.query < tile.span.length)
    return chunks


@gluon.jit
def keys_to_copy(operands: Operands, tiling: Tiling, tile: QueryTile, first_slot: gl.tensor) -> gl.tensor:
    """Gives -1 for a key that none of the tile's queries sees. That is not read, so it may hold NaN."""
    keys, viewers = named_keys(operands, tiling, tile, first_slot, gl.arange(0, BLOCK_K, gl.SliceLayout(1, _BY_LINE)))
    return gl.where(viewers != 0, keys, -1)


@gluon.jit
def start_keys(operands: Operands, tile: QueryTile, keys: gl.tensor, chunks: gl.tuple) -> None:
    _start_copies(chunks, address(operands.k, tile.span.batch, keys, tile.kv_head), keys >= 0)


@gluon.jit
def publish() -> None:
    """Lets every warp's WGMMAs read what any warp has written to shared memory."""
    fence_async_shared()
    sync_warps()


@gluon.jit
def wait_for_copies() -> None:
    async_copy.wait_group(0)
    publish()


@gluon.jit
def start_products(a: gl.tuple, k: gl.tuple) -> gl.tensor:
    """Starts A Kᵀ, over the chunks that A has."""
    total = zeros(BLOCK_K)
    for n in gl.static_range(len(a)):
        total = warpgroup_mma(a[n], k[n].permute((1, 0)), total, use_acc=n > 0, is_async=True)
    return total


@gluon.jit
def store_chunk(tensor: Rows, operands: Operands, tiling: Tiling, chunk: gl.tensor, FIRST_COLUMN: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = chunk.type.layout
    tile, columns = own_tile(operands, tiling, LAYOUT), FIRST_COLUMN + indices(chunk)[1]
    at = address(tensor, tile.span.batch, tile.query, tile.head)[:, None] + columns[None, :]
    gl.store(at, chunk.to(at.dtype.element_ty), (tile.query < tile.span.length)[:, None])

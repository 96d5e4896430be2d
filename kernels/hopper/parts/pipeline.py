"""A ring of shared-memory buffers between a producer warp and the consumer warp groups."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...common.gluon_base import Smem
from ...common.tensors import Span
from .compat import aggregate, tma_load
from .mbarriers import Barriers
from .tiles import ATOM, chunks_of
from .tma import TmaTensor, coordinates, tma_buffers


@aggregate
class Pipeline:
    """Each role has its own copy. That counts the items that have passed, which gives the role its slot and phase."""

    buffers: Smem
    full: Smem  # Triton's own mbarriers, since TMA signals them
    empty: Barriers
    count: gl.tensor

    @gluon.jit
    def advance(self, items: gl.tensor = 1) -> "Pipeline":
        return Pipeline(self.buffers, self.full, self.empty, self.count + gl.to_tensor(items).to(gl.uint32))

    @gluon.jit
    def in_step_with(self, other: "Pipeline") -> "Pipeline":
        """Pipelines that move together share one count, and so one register."""
        return Pipeline(self.buffers, self.full, self.empty, other.count)

    @gluon.jit
    def slot(self) -> gl.tensor:
        return (self.count % self.empty.count).to(gl.int32)

    @gluon.jit
    def phase(self) -> gl.tensor:
        return (self.count // self.empty.count & 1).to(gl.int32)

    @gluon.jit
    def buffer(self) -> Smem:
        return self.buffers.index(self.slot())

    @gluon.jit
    def full_barrier(self) -> Smem:
        return self.full.index(self.slot())

    @gluon.jit
    def acquire(self) -> None:
        """The producer waits until the consumers have released the slot."""
        self.empty.wait(self.phase() ^ 1, self.slot())

    @gluon.jit
    def load(
        self,
        tensor: TmaTensor,
        span: Span,
        head: gl.tensor,
        row: gl.tensor,
        MORE: gl.constexpr = 0,
        column: gl.tensor = 0,
    ) -> None:
        """The producer fills the slot by TMA. The caller loads `MORE` bytes on the same barrier."""
        BOXES: gl.constexpr = self.buffers.shape[0] // self.empty.count
        self.acquire()
        mbarrier.expect(self.full_barrier(), tensor.descriptor.block_type.nbytes * BOXES + MORE)
        for box in gl.static_range(BOXES):
            at = coordinates(tensor, span, head, row, column + box * ATOM)
            tma_load(tensor.descriptor, at, self.full_barrier(), self.buffers.index(self.slot() * BOXES + box))

    @gluon.jit
    def wait(self) -> Smem:
        """A consumer waits until the slot is full."""
        mbarrier.wait(self.full_barrier(), self.phase())
        return self.buffer()

    @gluon.jit
    def chunks(self, DIM: gl.constexpr) -> gl.tuple:
        """Returns the tile in the slot, as column chunks."""
        return chunks_of(self.buffers, self.slot(), DIM)

    @gluon.jit
    def wait_for_chunks(self, DIM: gl.constexpr) -> gl.tuple:
        self.wait()
        return self.chunks(DIM)

    @gluon.jit
    def release(self) -> None:
        """Each consumer warp says that it is done with the slot."""
        self.empty.arrive(self.slot())


@gluon.jit
def open_pipeline(buffers: Smem, empty: Barriers) -> Pipeline:
    gl.static_assert(buffers.shape[0] % empty.count == 0)
    full = gl.allocate_shared_memory(gl.int64, [empty.count, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(empty.count):
        mbarrier.init(full.index(slot), count=1)
    return Pipeline(buffers, full, empty, gl.to_tensor(0).to(gl.uint32))


@gluon.jit
def tma_pipeline(tensor: TmaTensor, ROWS: gl.constexpr, DIM: gl.constexpr, empty: Barriers) -> Pipeline:
    """Allocates a pipeline with one [ROWS, DIM] tile for each barrier in `empty`."""
    return open_pipeline(tma_buffers(tensor, empty.count, ROWS, DIM), empty)

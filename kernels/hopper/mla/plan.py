"""The host side of the MLA decode kernels. Shared memory leaves their tiles no choice."""

from functools import partial

from flashtune.compiler.ptx import evict_first, share_operands
from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint
from flashtune.core.plan import Constant, Plan, ceil_div, padded_dim

from ...common.combine import plan_combine
from ...common.gluon_base import common_refusal
from ...common.kv_layout import kv_argument
from ...common.split_kv import even_programs, plan_splits
from ..decode.arguments import decode_arguments
from ..parts.kv_loader import as_16_bits, block_tma_argument, is_gathered
from ..parts.mbarriers import SPARE_BYTES
from ..parts.tma import TmaTensor, tma_refusal
from ..parts.wgmma import MMA_ROWS
from .few_rows import MOST_ROWS, REGISTERS, few_rows_kernel
from .kernel import mla_kernel
from .loads import BLOCK_K, DIM, FIRST_COLUMNS, HALF, STAGES

_IDLE, _IDLE_IF_UNCUT = 0.05, 0.1  # shares of the SMs. Partial results cost as much.
_FEWEST_BLOCKS = 2  # of a split with a whole tile of rows, whose partial result is twice as large as a block


def refusal(call: Call) -> str | None:
    if not call.has_values_in_keys:
        return "at head dim 576 it needs v_cache to be k_cache[..., :512]"
    if call.problem.fp8_queries or (call.problem.fp8_cache and not call.problem.page_size):
        return "it takes an FP8 latent only in pages, and with 16-bit queries"
    return common_refusal(call.problem, DIM.value) or tma_refusal(call, "q", "k")


def footprint() -> Footprint:
    shared = 2 * (STAGES.value * BLOCK_K.value * DIM.value + MMA_ROWS.value * (DIM.value + BLOCK_K.value))
    return Footprint(MMA_ROWS.value, BLOCK_K.value, 12, STAGES.value, shared, 1.0)


def _has_few_rows(call: Call) -> bool:
    """In a batch-invariant call, the longest of the packed sequences must not choose the kernel."""
    problem = call.problem
    is_free = not (problem.fp8_cache or (call.invariant and problem.varlen))
    return is_free and problem.queries * problem.group <= MOST_ROWS


def _column_range(call: Call, first: int) -> TmaTensor:
    """Where K is no wider than V, its own range cannot be empty. So that holds its last columns, which meet zeros."""
    dim, width = call.problem.head_dim, min(HALF.value, DIM.value - first)
    view = call.views["k"].columns(min(first, dim - 16), min(first + width, dim))
    view = as_16_bits(view, call.problem.dtype) if call.problem.fp8_cache else view
    return block_tma_argument(call, view, BLOCK_K.value, width)


def plan(call: Call, device: Device, found: Plan) -> Plan:
    """Adds its launches to `found`."""
    problem, most = call.problem, even_programs(call.problem, MMA_ROWS.value, device.sms, _IDLE, _IDLE_IF_UNCUT)
    if (row_tiles := problem.queries * problem.group // MMA_ROWS.value) and not call.invariant:
        blocks = problem.batch * problem.kv_heads * ceil_div(problem.keys, _FEWEST_BLOCKS * BLOCK_K.value)
        most = min(most, row_tiles * blocks)
    splits = plan_splits(found, call, MMA_ROWS.value, BLOCK_K.value, most, MMA_ROWS.value)
    own, items = decode_arguments(found, call, kv_argument(call, device)._replace(k=None, v=None), splits)  # type: ignore[arg-type]
    tensors = tuple(_column_range(call, first) for first in FIRST_COLUMNS.value)
    rewrites = (evict_first,) * (splits.row_tiles == 1 and not is_gathered(call))
    programs, rows = splits.count * splits.programs_each, padded_dim(max(problem.queries * problem.group, 1), least=8)
    add = partial(found.add, label=problem.label, spare_shared=SPARE_BYTES, pdl=True)
    for walked in (own, items) if items and items.splits.sharing.searched else (own,):
        if walked is own and _has_few_rows(call):
            registers = sum(REGISTERS.value) // 2
            add(few_rows_kernel, programs, tensors, own, Constant(rows), registers=registers, rewrites=rewrites)
        else:
            fp8 = Constant(problem.fp8_cache)
            add(mla_kernel, programs, tensors, walked, fp8, registers=128, rewrites=(share_operands, *rewrites))
    plan_combine(found, call, own.attention, splits, pdl=True)
    return found

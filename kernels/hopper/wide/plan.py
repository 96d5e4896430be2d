"""The host side of the forward kernel for head dims past 256. Shared memory leaves its tiles no choice."""

from flashtune.compiler.ptx import drop_group_syncs, share_operands
from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint
from flashtune.core.plan import COUNTER, Plan, Pointer, ceil_div
from flashtune.core.problem import LATENT_DIMS, Problem

from ...common.finite_keys import plan_finite_keys
from ...common.gluon_base import common_refusal
from ...common.key_splits import plan_join, with_key_splits
from ...common.softmax import statistics_argument
from ...common.tensors import rows_argument
from ..forward.arguments import Config
from ..forward.sweep import packed_heads, plan_sweep
from ..parts.kv_loader import block_tma_argument, tma_kv_argument
from ..parts.mbarriers import SPARE_BYTES
from ..parts.online_softmax import P_COLUMNS
from ..parts.tiles import ATOM
from ..parts.tma import tma_argument, tma_refusal
from ..parts.wgmma import MMA_ROWS
from .kernel import BLOCK_K, CHUNK, SLOTS, WideArguments, WideTiling, wide_kernel

CONFIG = Config(3, BLOCK_K.value, SLOTS.value, fixed_max=False)


def refusal(call: Call) -> str | None:
    if call.problem.fp8_cache:
        return "it takes FP8 only at head dims up to 256"
    return common_refusal(call.problem, LATENT_DIMS[0]) or tma_refusal(call, "q", "k", "v", "out")


def _tiling(problem: Problem) -> WideTiling:
    pieces = ceil_div(problem.head_dim, ATOM.value), 4 * ceil_div(problem.v_dim, 2 * CHUNK.value)
    return WideTiling(packed_heads(problem), MMA_ROWS.value // packed_heads(problem), *pieces)


def footprint(problem: Problem) -> Footprint:
    rows, keys = MMA_ROWS.value, BLOCK_K.value
    shared = 2 * (ATOM.value * (rows * _tiling(problem).k_pieces + SLOTS.value * keys) + rows * keys)
    return Footprint(rows, keys, 12, SLOTS.value, shared, 0.75)


def plan(call: Call, device: Device) -> Plan:
    problem, found, tiling = call.problem, Plan(), _tiling(call.problem)
    whole = plan_finite_keys(found, call, tiling.block_k)
    call = with_key_splits(found, whole, device, tiling.block_q, tiling.packed_heads)
    attention, schedule = plan_sweep(found, call, device, tiling.block_q, tiling.block_k)
    q = tma_argument(call.views["q"], MMA_ROWS.value, ATOM.value, problem.varlen, tiling.packed_heads)
    kv = tma_kv_argument(call, device, tiling.block_k, (ATOM.value, ATOM.value))
    kv = kv._replace(v=block_tma_argument(call, call.views["v"], P_COLUMNS.value, CHUNK.value))
    arguments = WideArguments(q, rows_argument(call.views["out"]), kv, statistics_argument(call), attention)
    rewrites = (drop_group_syncs, share_operands) if tiling.v_pieces > 4 else (drop_group_syncs,)
    options = {"registers": 128, "spare_shared": SPARE_BYTES, "rewrites": rewrites, "label": problem.label, "pdl": True}
    programs = min(schedule.tiles, device.sms)
    found.add(wide_kernel, programs, arguments, schedule, Pointer(COUNTER), tiling.argument(), **options)
    plan_join(found, whole, call, attention, device)
    return found

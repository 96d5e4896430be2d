"""Compiles kernels for a card that is not present. A script, since the test process may run Triton's interpreter."""

import sys
import warnings
from dataclasses import replace

from support import problem

from flashtune.compiler.executable import compile_plan
from flashtune.compiler.resources import resources_of
from flashtune.compiler.sass import disassemble
from flashtune.core.call import View
from flashtune.hardware.cards import CARDS
from flashtune.kernels.portable.merge import plan_merge
from flashtune.runtime.describe import call_of, decode_call, input_layouts
from flashtune.runtime.dispatch import select, select_append
from flashtune.runtime.request import Options
from flashtune.tune.space import all_candidates

MOST_SPILL_BYTES = 400
LONG = {"queries": 4096, "heads": 8, "dim": 128, "causal": True}
CACHE = {"queries": 1, "keys": 4096, "heads": 8, "kv_heads": 2, "dim": 128}
MLA = {"queries": 2, "keys": 4096, "heads": 64, "kv_heads": 1, "dim": 576, "v_dim": 512, "causal": True}
FP8 = {"fp8_cache": True, "fp8_queries": True}
INDEXER = {"kv_heads": 1, "topk": 64, "indexer": True, "k_is_v": True}
EVERYTHING = {"window": (100, -1), "softcap": 30.0, "alibi": True, "sinks": True, "dtype": "float16", "dim": 64}
TABLE = "t0: bfloat16; tanh(score) + t0[head, (query - key) % 33]"
FUNCTIONS = {"score_mod": TABLE, "mask_mod": "t0: int64; t0[batch, query] == t0[batch, key]", "block_size": (64, 32)}
GROUPS = {
    "plain": [problem(**LONG), problem("decode", **CACHE)],
    "defaults": [problem(**LONG | {"dim": dim, "batch": 8}) for dim in (64, 80, 128, 256)],
    "fp32-defaults": [problem(**LONG | {"dim": dim}, dtype="float32") for dim in (32, 64)],
    "features": [problem(**LONG | EVERYTHING, kv_heads=1, dropout=0.1, varlen=True)],
    "masks": [problem(**LONG, mask="keys"), problem(**LONG | {"dim": 64}, mask="dense")],
    "functions": [problem(**LONG | {"causal": False}, **FUNCTIONS), problem("decode", **CACHE, score_mod=TABLE)],
    "caches": [
        problem("decode", **CACHE | EVERYTHING | {"window": (-1, -1)}, page_size=16, fp8_cache=True),
        problem("forward", **LONG, page_size=16, varlen=True),
    ],
    "serving": [
        problem("forward", **LONG | {"kv_heads": 2}, page_size=1, varlen=True, window=(100, -1)),
        problem("decode", **CACHE | {"queries": 8, "dim": 80}, page_size=24, fp8_cache=True, draft=True),
        problem("decode", **CACHE | {"queries": 16}, page_size=16, draft=True, alibi=True, window=(100, -1)),
    ],
    "mla": [problem("decode", **MLA, page_size=64), problem("decode", **MLA, page_size=1, draft=True, sinks=True)],
    "fp8": [
        problem("forward", **LONG | FP8 | {"dim": 64}, varlen=True),
        problem("forward", **LONG | FP8 | {"dim": 256}),
        problem("forward", **LONG | FP8, page_size=16, varlen=True),
    ],
    "dims": [
        problem("forward", **LONG | {"dim": 64, "batch": 16}),
        problem(**LONG | {"dim": 80, "queries": 16384}),
        problem(**LONG | {"dim": 256}, deterministic=True),
        problem(**LONG | {"dim": 160}),
        problem(**LONG | {"dim": 192}),  # ptxas gives it commits of their own
    ],
    "uneven": [
        problem(**LONG | {"dim": 192}, v_dim=128, varlen=True, window=(100, -1)),  # it leaves the least shared memory
        problem(batch=512, queries=49, dim=32),
    ],
    "topk": [
        problem(**LONG | {"dim": 64}, kv_heads=2, topk=4, topk_block=128, topk_per_head=True),
        problem(**LONG | {"dim": 64}, kv_heads=2, topk=32, topk_block=3, topk_per_head=True, deterministic=True),
        problem("forward", **MLA | {"queries": 1}, topk=2048, k_is_v=True),
        problem("forward", **LONG, **INDEXER),
        problem("forward", **LONG, **INDEXER, topk_block=32, topk_per_head=True),
    ],
    "topk-wide": [
        problem(**MLA | {"queries": 4096}, topk=2048, k_is_v=True),
        problem("forward", **MLA | {"queries": 4096, "heads": 8}, topk=2048, k_is_v=True),
        problem(**LONG | {"dim": 256, "batch": 1, "heads": 24}, kv_heads=2, topk=512, topk_block=4),
        problem(**LONG | {"dim": 64}, kv_heads=2, topk=64, dtype="float32"),
    ],
    "derivatives": [problem("jvp", **LONG), problem("double_backward", **LONG | {"dim": 64}, softcap=30.0)],
    "d512": [
        problem(**LONG | {"dim": 512}, kv_heads=2),
        problem(**MLA | {"queries": 4096}, varlen=True),
        problem("forward", **LONG | {"dim": 320, "kv_heads": 2}, page_size=16, varlen=True, window=(300, -1)),
    ],
    "fp8-latent": [problem("decode", **MLA, page_size=size, fp8_cache=True) for size in (64, 1)],
    "shared-bias": [problem(batch=1024, queries=144, dim=32, mask="dense", dropout=0.1)],
    "few-tiles": [problem("forward", **LONG | {"batch": 1, "queries": 256}, keys=32768, sinks=True)],
    "wide": [
        problem(**LONG | {"dim": 192}, v_dim=128),
        problem(**LONG | {"dim": 256}, dtype="float32"),
        problem(**LONG | {"dim": 512}, dtype="float32"),
    ],
}


def compile_append(wanted, device):
    shapes = {
        f"new_{n}": (wanted.batch, 1, wanted.kv_heads, dim) for n, dim in (("k", wanted.head_dim), ("v", wanted.v_dim))
    }
    shapes |= dict.fromkeys(() if wanted.is_latent else ("rotary_cos", "rotary_sin"), (4096, 16))
    inputs = input_layouts(wanted) | {name: View.dense(name, wanted.dtype, shape) for name, shape in shapes.items()}
    select_append(call_of(wanted, inputs, Options(appended=1)), device, -1, False)
    print("append")


def compile_merge(device):
    names = [
        f"{prefix}{name}{suffix}" for prefix in ("", "d_") for name in ("out", "lse") for suffix in ("", "_0", "_1")
    ]
    views = {
        n: View.dense(n, *(("bfloat16", (2, 9, 4, 80)) if "out" in n else ("float32", (2, 9, 4, 1)))) for n in names
    }
    for given in (views, {name: views[name] for name in names[:6]}):
        compile_plan(plan_merge(given, 2), device)
    print("merge")


def report(chosen):
    for binary in chosen.binaries:
        assert not binary.missed_optimisations, f"{binary.name}: {binary.missed_optimisations}"
        if binary.name.startswith("flashtune_hopper") and "GMMA." in (sass := disassemble(binary.cubin)):
            assert sass.count("WARPGROUP.DEPBAR") < sass.count("GMMA."), f"ptxas serialised the WGMMAs of {binary.name}"
    print(chosen.choice.kernel)


def main(card, group):
    """Prints each choice. Selection compiles it, and checks it against the card's shared memory."""
    warnings.simplefilter("error", UserWarning)
    device = CARDS[card].device
    for wanted in GROUPS[group]:
        training = wanted.pass_ == "backward"
        options = Options(training=training, wants_lse=training and wanted.sinks, mask_gradient=wanted.mask == "dense")
        options = options._replace(captured_gradients=int(training and bool(wanted.score_mod)))
        for one in [replace(wanted, pass_="forward"), wanted] if training else [wanted.as_dispatched()]:
            layouts = input_layouts(one)
            if group == "shared-bias":
                layouts["attn_mask"] = View.dense("attn_mask", one.dtype, (one.heads, one.queries, one.keys))
            call = call_of(one, layouts, options._replace(splits=3 * one.draft))
            chosen = select(call, device, use_profiles=not group.endswith("defaults"))
            if group.endswith("defaults"):
                assert chosen.choice == all_candidates(one, device)[0].choice, "it does not fit"
                for launch, binary in zip(chosen.plan.launches, chosen.binaries, strict=True):
                    assert resources_of(launch, binary).spill_bytes <= MOST_SPILL_BYTES, f"{binary.name} spills"
            report(chosen)
            if rest := decode_call(call):
                report(select(rest, device))
        if wanted.draft:
            compile_merge(device)
        elif wanted.pass_ == "decode" and not (wanted.score_mod or wanted.fp8_queries):
            compile_append(wanted, device)


if __name__ == "__main__":
    main(*sys.argv[1:])

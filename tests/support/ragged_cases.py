"""Small ragged cases that reach every kernel, for compute-sanitizer. Arguments: FAMILY PART PARTS."""

import os
import sys
import warnings

import torch
from support import inputs_for, randn

from flashtune import flash_attn_with_kvcache
from flashtune.core.errors import FlashtuneWarning
from flashtune.measure.inputs import give_bias
from flashtune.runtime.dispatch import device_of
from flashtune.runtime.passes import Policy, using
from flashtune.tune.space import all_candidates

TRAINING = [
    {"causal": True, "dim": 40},
    {"varlen": True, "dropout": 0.25},
    {"mask": "keys", "window": (70, 20)},
    {"mask": "dense"},
    {"varlen": True, "dim": 200, "causal": True},
    {"causal": True, "batch": 140},
    {"varlen": True, "dim": 192, "v_dim": 128, "causal": True},
    {"dim": 72, "keys": 8300},
    {"dim": 160, "deterministic": True},
    {"varlen": True, "dim": 328, "causal": True},
    {"dim": 576, "v_dim": 512, "keys": 2100, "causal": True},
    {"dim": 24, "queries": 600, "keys": 49},
    {"mask_mod": "abs(query - key) < 70", "block_size": (64, 32), "score_mod": "t0: float32; score + t0[query % 7]"},
]
DECODING = [{}, {"page_size": 16}, {"varlen": True, "queries": 4, "causal": True, "page_size": 16}]
DECODING += [{"fp8_cache": True}, {"page_size": 1, "queries": 5, "draft": True}, {"page_size": 16, "queries": 11}]
DECODING += [{"dim": 576, "v_dim": 512, "kv_heads": 1, "page_size": size} for size in (64, 3)]
DECODING += [DECODING[-1] | {"fp8_cache": True}, {"dim": 328, "v_dim": 136, "page_size": 16}]
STEP = {"batch": 4, "step": ((1, 131, 197), (2, 1, 65), (1, 3, 150)), "varlen": True, "causal": True}
FP8 = {"fp8_cache": True, "fp8_queries": True}
PREFILL = [STEP | {"page_size": 16}, STEP | {"page_size": 1, "window": (70, -1)}, FP8 | {"varlen": True}]
PREFILL += [STEP | {"page_size": 16, "window": (70, -1), "dim": 128}, STEP | FP8 | {"page_size": 16}]
SHARED = {
    "batch": 31,
    "queries": 2,
    "keys": 700,
    "step": ((30, 1, 700), (1, 2, 555)),
    "shared": ((7, 512),),
    "varlen": True,
}
PREFILL += [SHARED | {"page_size": 16, "causal": True}, SHARED | {"page_size": 1, "window": (500, -1), "causal": True}]
PREFILL += [SHARED | {"page_size": 64, "dim": 576, "v_dim": 512}]
TOPK = [{"topk": 37, "causal": True}, {"topk": 3, "topk_block": 50}, {"topk": 600, "queries": 1, "dim": 40}]
TOPK += [{"topk": 70, "queries": 3, "dim": 576, "v_dim": 512, "k_is_v": True, "causal": True}]
INDEXERS = [{}, {"topk_per_head": True, "topk_block": 50}, {"compress_ratio": 4, "causal": True}]

warnings.simplefilter("error", FlashtuneWarning)  # a fast kernel that does not compile must not be passed over
if sys.argv[1] == "portable":
    os.environ["FLASHTUNE_KERNELS"] = "portable"
share = slice(int(sys.argv[2]), None, int(sys.argv[3]))
with using(Policy(use_profiles=False)):
    for features in TRAINING[share]:
        inputs = inputs_for("cuda", **{"queries": 131, "keys": 197, "kv_heads": 1} | features)
        if features.get("mask") == "dense":
            inputs.tensors["attn_mask"].requires_grad_()
        inputs.tensors.get("score_mod_0", inputs.tensors["q"]).requires_grad_()
        inputs.run().backward(inputs.d_out)
    for keys in (77, 130)[share]:
        inputs = inputs_for("cuda", batch=141, queries=131, keys=keys, dim=24, mask="dense")
        give_bias(inputs, "learned")
        inputs.run().backward(inputs.d_out)
    for features in PREFILL[share]:
        inputs_for("cuda", "forward", **{"queries": 131, "keys": 197, "kv_heads": 1} | features).run()
    for features in DECODING[share]:
        shape = {"batch": 4, "queries": 1, "keys": 600, "heads": 8, "kv_heads": 2} | features
        inputs_for("cuda", "decode", lengths=[600, 0, 65, 333], **shape).run()
    for queries in (1, 70)[share]:
        q, pages, turns = randn("cuda", 2, queries, 2, 64), randn("cuda", 4, 16, 2, 64), randn("cuda", 32, 16)
        table, lengths = (torch.tensor(n, dtype=torch.int32, device="cuda") for n in ([[0, 9], [-1, 3]], [31, 99]))
        flash_attn_with_kvcache(q, pages, pages.clone(), q, q, turns, turns, lengths, block_table=table, causal=True)
for features in TOPK[share]:  # under each strategy, with indices on both sides of the keys
    inputs = inputs_for("cuda", **{"queries": 131, "keys": 197, "kv_heads": 1} | features)
    inputs.tensors["indices"].mul_(3).sub_(4)
    for wanted in (inputs.problem.in_pass("forward"), inputs.problem):
        candidates = reversed(all_candidates(wanted, device_of(torch.device("cuda:0"))))
        kinds = {(one.choice.kernel, getattr(one.config, "strategy", None)): one for one in candidates}
        for candidate in kinds.values():
            with using(Policy({wanted.operation: candidate.choice}, use_profiles=False)):
                inputs.run().backward(inputs.d_out)
for features in INDEXERS[share]:
    inputs_for("cuda", "forward", 2, 131, 197, 3, 1, topk=3, indexer=True, k_is_v=True, **features).run()
torch.cuda.synchronize()

"""Top-k problems in flashtune.yaml, profiles, the tuner's space, `trace` and the benchmark's peers."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from support import entry, problem

from flashtune import topk_attention
from flashtune.bench.peers import sparse
from flashtune.bench.run import check_peer
from flashtune.bench.suites import SUITES
from flashtune.core.errors import FlashtuneError
from flashtune.core.profile import Profile
from flashtune.hardware.cards import CARDS
from flashtune.kernels.registry import kernels_for
from flashtune.measure.accuracy import checker_for
from flashtune.measure.inputs import make_inputs
from flashtune.runtime.dispatch import in_default_order
from flashtune.store import codec
from flashtune.tune.benchmarker import check_problem
from flashtune.tune.space import all_candidates, shortlist
from flashtune.workloads.file import read_workloads
from flashtune.workloads.writer import workload_text

PROBLEMS = [case.problem for name in ("topk", "indexer") for case in SUITES[name]]


def read(tmp_path, text):
    (tmp_path / "w.yaml").write_text(text)
    return list(read_workloads(tmp_path / "w.yaml").problems)


def test_the_suites_problems_come_back_from_a_workload_file_and_a_profile(tmp_path):
    assert len(SUITES["topk"]) == 14 and set(read(tmp_path, workload_text("sparse", PROBLEMS))) == set(PROBLEMS)
    profile = Profile(CARDS["h100"].device, tuple(map(entry, PROBLEMS)))
    assert codec.loads(codec.dumps(profile)) == profile


def test_an_indexer_has_only_a_forward_pass(tmp_path):
    found = read(tmp_path, "workloads: {heads: 4, head_dim: 64, seq_len: 512, topk: 32, indexer: true}")
    assert [*map(str, found)] == ["forward bf16 1x512x4/1x64 topk=32 indexer"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [("topk_block: 4", "topk_block needs topk"), ("topk: 8, window: 64", "topk cannot go with window")],
)
def test_a_setting_that_does_not_fit_is_refused(tmp_path, keys, words):
    with pytest.raises(FlashtuneError, match=words):
        read(tmp_path, f"workloads: {{heads: 4, head_dim: 64, seq_len: 512, {keys}}}")


@pytest.mark.parametrize("card", ["h100", "a100", "rtx4090"])
def test_the_tuner_can_check_each_candidate_on_its_small_problem(card):
    device = CARDS[card].device
    for wanted in PROBLEMS:
        candidates, small = all_candidates(wanted, device), check_problem(wanted)
        offered = {candidate.choice for candidate in all_candidates(small, device)}
        assert small.refusal() is None and {one.choice for one in shortlist(candidates, device)} <= offered


def test_the_default_strategy_follows_the_shape():
    card = CARDS["h100"].device

    def default(pass_="forward", **shape):
        wanted = problem(pass_, 1, kv_heads=2, dim=128, causal=True, **shape)
        kernels = in_default_order(kernels_for(card, wanted.operation), wanted, card)
        kernel, config = next((kernel, config) for kernel in kernels for config in kernel.configs(wanted, card))
        return getattr(config, "strategy", kernel.family)

    assert default(queries=65536, heads=128, topk=1024) == "gather"
    assert default(queries=512, heads=8, topk=128) == "union"
    assert default(queries=8192, heads=24, topk=4096) == "hopper"
    for pass_ in ("forward", "backward"):
        assert default(pass_, queries=65536, heads=32, topk=16, topk_block=128) == "by_keys"


def flat_attention(q, latent, slots, scale):
    """As the peers' kernels have it: one sequence, whose values are up to 512 of the keys' columns."""
    keys = latent[None, :, None]
    return topk_attention(q[None], keys, keys[..., :512], slots[None], scale, return_lse=True)


@pytest.fixture
def stand_ins(monkeypatch):
    def forward(q, kv, slots, attn_sink, topk_length, softmax_scale):
        assert q.shape[1] >= 16 and torch.equal(slots >= 0, torch.arange(slots.shape[1]) < topk_length[:, None])
        out, lse = flat_attention(q, kv, slots, softmax_scale)
        return {"out": out[0], "lse": lse[0].T}

    @torch.enable_grad()
    def backward(q, kv, out, d_out, lse, sinks, slots, topk_length, softmax_scale):
        out = flat_attention(q.requires_grad_(), kv.requires_grad_(), slots, softmax_scale)[0][0]
        return dict(zip(("dq", "dkv"), torch.autograd.grad(out, (q, kv), d_out), strict=True))

    def gather_attn(q, local, kv, indices, scale, **_):
        keys = kv.transpose(1, 2)
        return topk_attention(q.transpose(1, 2), keys, keys, indices, scale).transpose(1, 2)

    def with_kvcache(q, k, v, qv, page_table, cache_seqlens, softmax_scale, num_splits):
        slots = page_table.where(torch.arange(page_table.shape[1]) < cache_seqlens[:, None], -1)
        out = flat_attention(torch.cat([qv, q], -1)[:, 0], torch.cat([v, k], -1)[:, 0, 0], slots, softmax_scale)[0]
        return out.transpose(0, 1)

    modules = {
        "cudnn.deepseek_sparse_attention": SimpleNamespace(
            sparse_attention_forward_wrapper=forward, sparse_attention_backward_wrapper=backward
        ),
        "attn_gym.sparse": SimpleNamespace(gather_attn=gather_attn),
        **{f"attn_gym.sparse.gather_attn.impl.triton.{name}": ModuleType(name) for name in ("forward", "backward")},
        "flash_mla": SimpleNamespace(
            flash_mla_sparse_fwd=lambda q, kv, slots, scale: flat_attention(q, kv[:, 0], slots[:, 0], scale)[0]
        ),
        "flash_attn_interface": SimpleNamespace(flash_attn_with_kvcache=with_kvcache),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(sparse, "find_spec", lambda name: True)


LATENT = {"kv_heads": 1, "dim": 576, "v_dim": 512, "k_is_v": True}
GROUPED = {"kv_heads": 2, "dim": 256, "topk_block": 4, "topk_per_head": True}


@pytest.mark.parametrize(
    ("peer", "pass_", "shape"),
    [
        ("cudnn-sparse", "backward", LATENT),
        ("cudnn-sparse", "backward", GROUPED),
        ("attn-gym", "backward", GROUPED),
        ("flash-mla-sparse", "forward", LATENT),
        ("fa3-sparse", "forward", LATENT),
        ("torch-indexer", "forward", {"kv_heads": 1, "indexer": True, "k_is_v": True, "dtype": "float32"}),
    ],
)
def test_a_peer_is_given_the_same_problem(peer, pass_, shape, stand_ins, cpu_path):
    inputs = make_inputs(problem(pass_, 2, 21, heads=4, topk=3, causal=True, overlap=0.5, **shape), "cpu")
    assert check_peer(sparse.sparse_peers()[peer](inputs), inputs, checker_for(inputs).expected) is None

"""Head dims past 256, and training on MLA's latent."""

import pytest
import torch
from support import NAN, assert_accurate, inputs_for, problem, randn, recorded

import flashtune
from flashtune.hardware.cards import CARDS
from flashtune.kernels.portable import stored_scores
from flashtune.kernels.portable.backward import Backward
from flashtune.measure.accuracy import Checker
from flashtune.runtime.describe import call_of


@pytest.fixture
def short_bands(monkeypatch):
    """Each band is one tile of queries."""
    monkeypatch.setattr(stored_scores, "ROWS_PER_SM", 0)
    monkeypatch.setattr(stored_scores, "FEWEST_ROWS", 0)


@pytest.mark.parametrize(
    "features",
    [
        {"dim": 512, "causal": True, "queries": 260, "keys": 300, "kv_heads": 1, "batch": 1},
        {"dim": 320, "window": (20, 9), "keys": 400, "softcap": 5.0, "alibi": True, "dtype": "float16", "heads": 1},
        {"dim": 264, "v_dim": 64, "varlen": True, "causal": True, "dropout": 0.2, "batch": 3, "keys": 140},
        {"dim": 72, "v_dim": 264, "mask": "keys", "causal": True, "queries": 270, "keys": 100},
        {"dim": 264, "mask": "dense", "heads": 1},
        {"dim": 576, "v_dim": 512, "causal": True, "kv_heads": 1, "batch": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("kernel_device", ["portable"], indirect=True)
def test_the_backward_pass_in_bands(kernel_device, short_bands, features):
    with recorded() as ran:
        assert_accurate(inputs_for(kernel_device, **features))
    assert "waves=" in ran[-1].choice


@pytest.mark.parametrize("kernel_device", ["portable"], indirect=True)
def test_bands_do_not_rest_on_the_longest_lengths(kernel_device, short_bands):
    inputs = inputs_for(kernel_device, queries=260, heads=1, dim=264, varlen=True, lengths=[3, 260])
    checker = Checker(inputs)
    inputs.extra |= {"max_seqlen_q": 70, "max_seqlen_k": 70}
    assert checker.refusal(checker.flashtune_results()) is None


@pytest.mark.parametrize("kernel_device", ["portable"], indirect=True)
def test_keys_that_no_query_sees_may_hold_nan(kernel_device):
    inputs = inputs_for(kernel_device, batch=1, queries=20, keys=300, heads=1, dim=264, window=(30, 0))
    checker = Checker(inputs)
    inputs.tensors["k"].detach()[:, :250] = inputs.tensors["v"].detach()[:, :250] = NAN
    assert checker.refusal(checker.flashtune_results()) is None


def test_the_scratch_memory_grows_only_with_the_tokens():
    def scratch_bytes(tokens):
        wanted, card = problem(batch=1, queries=tokens, heads=8, kv_heads=2, dim=512), CARDS["h200"].device
        return Backward().plan(call_of(wanted), Backward().configs(wanted, card)[0], card).scratch_bytes

    assert scratch_bytes(65536) == 4 * scratch_bytes(16384) < 2**32


def test_the_latent_trains_as_one_tensor(device):
    q, latent = randn(device, 1, 70, 2, 576, grad=True), randn(device, 1, 70, 1, 576, grad=True)
    out = flashtune.flash_attn_func(q, latent, latent[..., :512], causal=True)
    wide_q, wide = (x.double().transpose(1, 2) for x in (q, latent))
    scores = (wide_q @ wide.mT * 576**-0.5).masked_fill(torch.ones(70, 70, device=device).triu(1) > 0, -torch.inf)
    expected, d_out = (scores.softmax(-1) @ wide[..., :512]).transpose(1, 2), torch.randn_like(out)
    found, wanted = ([y, *torch.autograd.grad(y, (q, latent), d_out)] for y in (out, expected.to(out.dtype)))
    torch.testing.assert_close(found, wanted, atol=3e-2, rtol=2e-2)


@pytest.mark.parametrize("packed", [False, True], ids=["K is V", "packed KV"])
def test_decoding_reads_k_once_only_if_it_is_v(device, packed):
    q, kv = randn(device, 2, 1, 40, 512), randn(device, 2, 150, 2, 1, 512)
    k, v = kv[:, :, 0], kv[:, :, int(packed)]
    with recorded() as ran:
        out = flashtune.flash_attn_kvpacked_func(q, kv) if packed else flashtune.flash_attn_with_kvcache(q, k, v)
    assert ran[0].call.has_values_in_keys != packed
    expected = (q[:, 0].double() @ k[:, :, 0].double().mT * 512**-0.5).softmax(-1) @ v[:, :, 0].double()
    torch.testing.assert_close(out[:, 0].double(), expected, atol=5e-3, rtol=1e-2)

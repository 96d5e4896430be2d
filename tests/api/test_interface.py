"""The public names and signatures, which must never change, and the errors for wrong arguments."""

import inspect
from collections import deque

import numpy
import pytest
import torch
from support import randn, recorded

import flashtune
from flashtune import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, scaled_dot_product_attention

TAIL = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
PACKING = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv {TAIL}",
    "flash_attn_kvpacked_func": f"q kv {TAIL}",
    "flash_attn_varlen_func": f"q k v {PACKING} {TAIL} block_table",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL}",
    "flash_attn_varlen_kvpacked_func": f"q kv {PACKING} {TAIL}",
    "flash_attn_with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad"
    " block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits"
    " return_softmax_lse",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_positional_arguments_are_those_of_flash_attn(name):
    parameters = inspect.signature(getattr(flashtune, name)).parameters.values()
    assert [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY] == SIGNATURES[name].split()


@pytest.mark.parametrize("name", [name for name in SIGNATURES if "packed" in name])
def test_a_packed_function_takes_what_its_signature_says(name):
    function, varlen = getattr(flashtune, name), "varlen" in name
    qkv = torch.randn(1, 8, 3, 4, 16, dtype=torch.float64)[0 if varlen else slice(None)]
    q, k, v = qkv.unbind(-3)
    given = {"qkv": qkv, "q": q, "kv": qkv[..., 1:, :, :], "softmax_scale": 0.5, "window_size": (3, 1), "softcap": 2.0}
    given |= {"alibi_slopes": torch.rand(4), "sinks": torch.rand(4)}
    parameters = inspect.signature(function).parameters
    named = {n: OFFSETS if "cu_" in n else 8 if "max_" in n else given.get(n, p.default) for n, p in parameters.items()}
    settings = {n: value for n, value in named.items() if parameters[n].default is not inspect.Parameter.empty}
    unpacked, packing = (flash_attn_varlen_func, (OFFSETS, OFFSETS, 8, 8)) if varlen else (flash_attn_func, ())
    bound, wanted = inspect.signature(function).bind(**named), unpacked(q, k, v, *packing, **settings)
    torch.testing.assert_close([function(**named), function(*bound.args, **bound.kwargs)], [wanted] * 2)
    for unknown in ("block_table", "attn_mask" if varlen else "max_seqlen_q"):
        with pytest.raises(TypeError, match=unknown):
            function(**named, **{unknown: OFFSETS})


Q = torch.zeros(2, 8, 4, 16)
OFFSETS = torch.tensor([0, 8], dtype=torch.int32)
WRONG = [
    (lambda: flash_attn_func(Q[:, :, :3], Q[:, :, :2], Q[:, :, :2]), ValueError, "k has shape .* divides the 3"),
    (lambda: flash_attn_func(Q[0], Q, Q), ValueError, r"q has shape .*\(batch, seq, heads, dim\)"),
    (lambda: flash_attn_func(Q, Q[..., :8], Q), ValueError, "k has shape .* head dim"),
    (lambda: flash_attn_func(Q, Q, Q[:, :4]), ValueError, "v has shape"),
    (lambda: flash_attn_func(Q, Q.half(), Q), TypeError, "k has dtype"),
    (lambda: flash_attn_func(Q.int(), Q, Q), TypeError, "q has dtype"),
    (lambda: flash_attn_func(Q, Q, Q.to("meta")), (ValueError, RuntimeError), "v is on meta"),
    (lambda: flash_attn_func(Q, None, Q), TypeError, "k must be a torch.Tensor"),
    (lambda: flash_attn_func(Q, Q, Q, 1.5), ValueError, "dropout_p"),
    (lambda: flash_attn_func(Q, Q, Q, softmax_scale="1"), TypeError, "softmax_scale"),
    (lambda: flash_attn_func(Q, Q, Q, softcap=float("nan")), ValueError, "softcap"),
    (lambda: flash_attn_func(Q, Q, Q, window_size=4), ValueError, "window_size"),
    (lambda: flash_attn_func(Q, Q, Q, sinks=torch.zeros(3)), ValueError, "sinks"),
    (lambda: flash_attn_func(Q, Q, Q, alibi_slopes=torch.zeros(3, 4)), ValueError, "alibi_slopes"),
    (lambda: flash_attn_func(Q, Q, Q, attn_mask=torch.zeros(2, 8)), ValueError, "attn_mask"),
    (lambda: flash_attn_func(Q, Q, Q, attn_mask=torch.zeros(8, 8).long()), TypeError, "attn_mask"),
    (lambda: flash_attn_func(Q, Q, Q, attn_mask=torch.eye(8).to_sparse()), TypeError, "attn_mask must be a dense"),
    (lambda: flashtune.flash_attn_qkvpacked_func(Q), ValueError, "qkv has shape"),
    (lambda: flash_attn_varlen_func(Q[0], Q[0], Q[0], OFFSETS.long(), OFFSETS, 8, 8), TypeError, "cu_seqlens_q"),
    (lambda: flash_attn_with_kvcache(Q, Q, Q, k=Q, cache_seqlens=0), ValueError, "k and v must be given together"),
    (lambda: flash_attn_with_kvcache(Q, Q, Q, cache_seqlens=OFFSETS[:1]), ValueError, "cache_seqlens"),
    (lambda: flash_attn_with_kvcache(Q, Q, Q, k_descale=torch.ones(1)), ValueError, "k_descale"),
    (lambda: scaled_dot_product_attention(Q, Q[:, :2], Q[:, :2]), ValueError, "enable_gqa"),
    (lambda: scaled_dot_product_attention(Q, Q, Q.half()), TypeError, "value has dtype"),
]


@pytest.mark.parametrize(("call", "error", "message"), WRONG, ids=[message for *_, message in WRONG])
def test_an_error_names_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


X = torch.randn(2, 8, 4, 16, dtype=torch.float64)
WINDOWS = [[3, 0], deque([3, 0]), range(3, -1, -3), numpy.array([3, 0]), torch.tensor([3, 0]), torch.Size([3, 0])]
WINDOWS += [tuple(torch.tensor([3, 0])), (numpy.int32(3), 0), torch.tensor([[3], [0]])]


@pytest.mark.parametrize("window", WINDOWS, ids=repr)
def test_a_window_is_any_pair(window):
    wanted = flash_attn_func(X, X, X, window_size=(3, 0))
    assert torch.equal(flash_attn_func(X, X, X, window_size=window), wanted)
    torch.testing.assert_close(flash_attn_with_kvcache(X, X, X, window_size=window), wanted)


@pytest.mark.parametrize(
    "off",
    [{"softcap": -1}, {"num_splits": -1}, {"num_splits": numpy.int64(0)}, {"window_size": (-7, 2**40)}, {"causal": 0}],
    ids=repr,
)
def test_flash_attns_ways_to_say_off(off):
    assert torch.equal(flash_attn_with_kvcache(X, X, X, **off), flash_attn_with_kvcache(X, X, X))


def test_numbers_may_be_tensors_or_numpys():
    packed = X[0], X[0], X[0], OFFSETS, OFFSETS
    found = flash_attn_varlen_func(*packed, torch.tensor(8), numpy.int64(8), 0, torch.tensor(0.5), numpy.True_)
    assert torch.equal(found, flash_attn_varlen_func(*packed, 8, 8, 0.0, 0.5, True))


def test_a_tensor_as_max_seqlen_takes_the_route_of_an_int(kernel_device):
    q, k = randn(kernel_device, 40, 4, 64), randn(kernel_device, 40 * 8, 1, 64)
    offsets = torch.arange(41, dtype=torch.int32, device=kernel_device)
    packed, longest = (q, k, k, offsets, offsets * 8), (offsets[1], offsets[8])
    with recorded() as ran:
        outs = flash_attn_varlen_func(*packed, *longest), flash_attn_varlen_func(*packed, 1, 8)
    assert torch.equal(*outs) and ran[0].call == ran[1].call
    assert list(flashtune.explain(flash_attn_varlen_func, *packed, *longest).passes) == ["decode"]


@pytest.mark.gpu
def test_errors_on_a_gpu():
    with pytest.raises(ValueError, match="k is on cpu"):
        flash_attn_func(Q.cuda(), Q, Q)
    with pytest.raises(ValueError, match="head dim from 1 to 512"):
        flash_attn_func(*[randn("cuda", 1, 1, 1, 520)] * 3)


def test_explain_has_no_effect(kernel_device):
    q, cache = randn(kernel_device, 1, 1, 2, 64), randn(kernel_device, 1, 64, 2, 64)
    before = cache.clone(), torch.get_rng_state()
    assert "decode" in str(flashtune.explain(flash_attn_with_kvcache, q, cache, cache, q, q, cache_seqlens=9))
    assert "dropout" in str(flashtune.explain(cache, cache, cache, 0.5))
    assert torch.equal(cache, before[0]) and torch.equal(torch.get_rng_state(), before[1])


def test_stats_counts_the_calls_that_ran_and_those_passed_on(switched, cpu_path):
    assert flashtune.stats() == {"ran": 0, "passed_on": {}}
    x = torch.zeros(1, 2, 8, 64, **switched)
    torch.nn.functional.scaled_dot_product_attention(x, x, x)
    scaled_dot_product_attention(x, x, x)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
    flashtune.stats()["passed_on"].clear()
    assert flashtune.stats() == {"ran": 2, "passed_on": {"sdpa_kernel asks for the math back end": 1}}

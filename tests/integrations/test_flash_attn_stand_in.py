"""`import flash_attn`, while the switch is on."""

import importlib.metadata
import importlib.util
import sys

import pytest
import torch
from torch.testing import assert_close

import flashtune

pytestmark = pytest.mark.skipif(importlib.util.find_spec("flash_attn"), reason="a real flash-attn is installed")
CLOSE = {"atol": 1e-2, "rtol": 1e-2} if torch.cuda.is_available() else {"atol": 1e-4, "rtol": 1e-4}


def test_it_exists_only_while_the_switch_is_on(switched):
    import flash_attn

    assert flash_attn.flash_attn_func is flashtune.flash_attn_func
    assert importlib.metadata.version("flash-attn") == flash_attn.__version__
    assert importlib.metadata.packages_distributions()["flash_attn"] == ["flash_attn"]
    flashtune.disable()
    assert not importlib.util.find_spec("flash_attn") and not importlib.util.find_spec("flash_attn_interface")


def test_a_real_one_keeps_all_but_its_attention(switched, tmp_path, monkeypatch):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("from .flash_attn_interface import *")
    (tmp_path / "flash_attn/flash_attn_interface.py").write_text("flash_attn_func = other = lambda *a, **k: 'real'")
    monkeypatch.syspath_prepend(tmp_path)
    x = torch.randn(1, 8, 2, 16, **switched)
    try:
        import flash_attn

        assert_close(flash_attn.flash_attn_func(x, x, x), flashtune.flash_attn_func(x, x, x))
        assert flash_attn.other() == flash_attn.flash_attn_func(x, x, x, newer_argument=1) == "real"
        flashtune.disable()
        assert flash_attn.flash_attn_func(x, x, x) == "real"
    finally:
        del sys.modules["flash_attn"], sys.modules["flash_attn.flash_attn_interface"]


@pytest.mark.parametrize("path", ["kernels", "plain PyTorch"])
@pytest.mark.parametrize("packed", [False, True])
def test_the_low_level_passes_work_on_a_part_of_the_keys(switched, monkeypatch, packed, path):
    """As a ring does: the backward pass gets the output and the LSE of all keys."""
    from flash_attn import flash_attn_interface as interface

    if path != "kernels":
        switched["device"] = "cpu"
        monkeypatch.setattr("flashtune.runtime.passes.uses_kernels", lambda q: False)
    q, k, v, d_out = (torch.randn(1, 24, 2, 16, **switched) for _ in range(4))
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    wanted = torch.autograd.grad(flashtune.flash_attn_func(*leaves), leaves, d_out)
    settings, backward = (0.0, None, False, -1, -1, 0.0, None, False), interface._flash_attn_backward
    out, lse, _, _ = interface._flash_attn_forward(q, k, v, *settings)
    d_q, d_k, d_v = torch.empty(2, *q.shape, **switched), torch.empty_like(k), torch.empty_like(v)
    for part, keys in enumerate((slice(0, 12), slice(12, 24))):
        given = d_out, q, k[:, keys], v[:, keys], out, lse, d_q[part], d_k[:, keys], d_v[:, keys]
        if packed:
            offsets = (torch.tensor([0, n], dtype=torch.int32, device=q.device) for n in (24, 12))
            given, backward = (*(x[0] for x in given), *offsets, 24, 12), interface._flash_attn_varlen_backward
        backward(*given, *settings)
    assert_close((d_q.sum(0), d_k, d_v), wanted, **CLOSE)
    with pytest.raises(ValueError, match="softmax_lse is"):
        backward(*given[:5], lse.mT, *given[6:], *settings)


def test_version_3(switched):
    import flash_attn_interface as version_3

    qkv = torch.randn(2, 10, 3, 2, 16, **switched)
    (q, k, v), wanted = qkv.unbind(2), flashtune.flash_attn_qkvpacked_func(qkv, 0.0, 0.5, True, return_lse=True)
    assert_close(version_3.flash_attn_func(q, k, v, 0.5, True, num_splits=4, return_attn_probs=True), wanted)
    assert_close(version_3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), 0.5, True, num_heads_q=2), wanted[0])
    offsets, options = (
        torch.tensor([0, 10, 20], dtype=torch.int32, device=q.device),
        {"softmax_scale": 0.5, "causal": True},
    )
    out = version_3.flash_attn_varlen_func(*qkv.flatten(0, 1).unbind(1), offsets, offsets, 10, 10, **options)
    assert_close(out, wanted[0].flatten(0, 1), **CLOSE)
    pages = torch.tensor([[1], [0]], dtype=torch.int32, device=q.device)
    assert_close(
        version_3.flash_attn_with_kvcache(q, k.flip(0), v.flip(0), page_table=pages, **options), wanted[0], **CLOSE
    )
    step = {"cu_seqlens_q": offsets, "max_seqlen_q": 10, "cache_seqlens": offsets.diff(), "page_table": pages}
    out = version_3.flash_attn_with_kvcache(q.flatten(0, 1), k.flip(0), v.flip(0), **step, **options)
    assert_close(out, wanted[0].flatten(0, 1), **CLOSE)
    with pytest.raises(RuntimeError, match="does not take `qv`"):
        version_3.flash_attn_func(q, k, v, qv=q)


def test_padding(switched):
    from flash_attn.bert_padding import pad_input, unpad_input, unpad_input_for_concatenated_sequences

    x, mask = torch.randn(2, 4, 3), torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]])
    tokens, indices, offsets, longest, used = unpad_input(x, mask)
    assert (indices.tolist(), offsets.tolist(), longest, used.tolist()) == ([1, 2, 4, 5, 6], [0, 2, 5], 3, [2, 3])
    assert offsets.dtype == torch.int32 and torch.equal(pad_input(tokens, indices, 2, 4), x * mask[..., None])
    _, indices, offsets, longest = unpad_input_for_concatenated_sequences(x, torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]]))
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def turned(x, first_position, interleaved):
    """The first 8 columns, as complex numbers."""
    angles = (torch.arange(x.shape[-3]) + first_position)[:, None, None] * 100.0 ** (-torch.arange(4) / 4)
    real, imaginary = ([0, 2, 4, 6], [1, 3, 5, 7]) if interleaved else ([0, 1, 2, 3], [4, 5, 6, 7])
    product, result = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * angles), x.clone()
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary(switched, interleaved):
    from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb, rotate_half

    layer, qkv = RotaryEmbedding(8, 100.0, interleaved), torch.randn(2, 5, 3, 2, 12, requires_grad=True)
    wanted = torch.stack([turned(qkv[:, :, n], 3, interleaved) for n in (0, 1)] + [qkv[:, :, 2]], 2)
    found, incoming = layer(qkv.clone(), seqlen_offset=3), torch.randn_like(qkv)
    assert_close(*([x, *torch.autograd.grad(x, qkv, incoming)] for x in (found, wanted)))
    x = qkv.detach().clone()
    layer(x[:, :, 0], x[:, :, 1:], torch.tensor([3, 3]))
    assert_close(x, wanted)
    x, tables = qkv.detach()[:, :, 0], (layer._cos_cached, layer._sin_cached)
    found = apply_rotary_emb(
        x.flatten(0, 1), *tables, interleaved, False, torch.tensor([0, 2]), torch.tensor([0, 5, 10])
    )
    assert_close(found, torch.cat([turned(x[0], 0, interleaved), turned(x[1], 2, interleaved)]))
    assert rotate_half(torch.arange(4.0), interleaved).tolist() == ([-1, 0, -3, 2] if interleaved else [-2, -3, 0, 1])

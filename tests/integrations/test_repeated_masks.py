"""torch.nn and diffusers copy a padding mask for each head. Under the switch it is still a key mask."""

import pytest
import torch
from support import recorded
from torch import nn
from torch.nn import functional

import flashtune

pytestmark = pytest.mark.usefixtures("cpu_path")


def masks_of(run):
    """The kinds of mask that flashtune saw. The results must be those without the switch."""
    with recorded() as ran:
        found = run()
    flashtune.disable()
    expected = run()
    tolerance = 1e-4 if expected[0].dtype == torch.float32 else 3e-2
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    return [bound.call.problem.mask for bound in ran if "d_out" not in bound.inputs]


def with_gradients(out, *inputs):
    return out, *torch.autograd.grad(out.sin().sum(), inputs)


def padding_of(x):
    return torch.arange(x.shape[1], device=x.device) >= torch.tensor([[20], [7]], device=x.device)


def test_a_transformer_in_training(switched):
    model = nn.Transformer(128, 2, 1, 1, 32, dropout=0.0, batch_first=True, **switched)
    x = torch.randn(2, 20, 128, **switched, requires_grad=True)
    masks = dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), padding_of(x))
    assert masks_of(lambda: with_gradients(model(x, x[:, :9], **masks), x)) == ["keys", "none", "keys"]


@pytest.mark.host
def test_a_learned_padding_mask_gets_its_gradient(switched):
    layer = nn.MultiheadAttention(32, 2, add_bias_kv=True, batch_first=True, **switched)
    x, bias = torch.randn(2, 20, 32, **switched), torch.randn(2, 20, **switched, requires_grad=True)
    assert masks_of(lambda: with_gradients(layer(x, x, x, bias, need_weights=False)[0], bias)) == ["keys"]


@pytest.mark.host
@pytest.mark.parametrize("queries", [1, 20])
def test_heads_that_differ_stay_apart(switched, queries):
    layer = nn.MultiheadAttention(32, 2, batch_first=True, **switched)
    x, bias = torch.randn(2, 20, 32, **switched), torch.randn(4, queries, 20, **switched)
    q = x[:, :queries]
    assert masks_of(lambda: layer(q, x, x, attn_mask=bias, need_weights=False)[:1]) == ["dense"]


@pytest.mark.host
def test_another_caller_with_the_same_layouts_keeps_its_heads(switched, monkeypatch):
    layer, x, given = nn.MultiheadAttention(32, 2, **switched), torch.randn(20, 2, 32, **switched), []
    with monkeypatch.context() as patch:
        patch.setattr(functional, "scaled_dot_product_attention", lambda *args: given.extend(args) or args[0])
        layer(x, x, x, padding_of(x.transpose(0, 1)), need_weights=False)
    given[3].normal_()

    def both():
        out = layer(x, x, x, padding_of(x.transpose(0, 1)), need_weights=False)[0]
        return out, functional.scaled_dot_product_attention(*given)

    assert masks_of(both) == ["keys", "dense"]


@pytest.mark.host
@pytest.mark.parametrize("edit", ["none", "before the view", "after the view", "of the base", "unfused"])
def test_diffusers(switched, edit):
    processors = pytest.importorskip("diffusers.models.attention_processor")

    def editing(layer, x, attention_mask, **_):
        whole = layer.prepare_attention_mask(attention_mask, 20, 2)
        if edit == "before the view":
            whole[1, :, 3] = -9.0
        mask, q = whole.view(2, 2, -1, 20), x.unflatten(2, (2, 16)).transpose(1, 2)
        (whole if edit == "of the base" else mask)[1, ..., 0] = -9.0
        return functional.scaled_dot_product_attention(q, q, q, mask)

    processor = {"none": None, "unfused": processors.AttnProcessor()}.get(edit, editing)
    layer = processors.Attention(32, heads=2, dim_head=16, processor=processor).to(**switched)
    x = torch.randn(2, 20, 32, **switched, requires_grad=True)
    mask = padding_of(x)[:, None].to(x.dtype) * -10000
    expected = {"none": ["keys"], "unfused": []}.get(edit, ["dense"])
    assert masks_of(lambda: with_gradients(layer(x, attention_mask=mask), x)) == expected

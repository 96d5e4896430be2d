"""Run by test_run.py. It knows nothing of flashtune: it runs some models, and saves their outputs and gradients."""

import sys

import torch
from torch import nn


def nanogpt():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(32, 96)

        def forward(self, x):
            q, k, v = (part.view(2, 20, 2, 16).transpose(1, 2) for part in self.qkv(x).split(32, 2))
            y = nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=0, is_causal=True)
            return x + y.transpose(1, 2).contiguous().view(2, 20, 32)

    return Block(), lambda model: model(torch.randn(2, 20, 32))


def encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0, batch_first=True), 1)
    padding = torch.arange(20) >= torch.tensor([[20], [7]])
    return model, lambda model: model(torch.randn(2, 20, 32), src_key_padding_mask=padding)


def vit():
    from timm.models.vision_transformer import VisionTransformer

    model = VisionTransformer(img_size=16, patch_size=4, embed_dim=32, depth=1, num_heads=2, num_classes=4)
    return model, lambda model: model(torch.randn(1, 3, 16, 16))


def dit():
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(2, 16, num_layers=1, sample_size=8, num_embeds_ada_norm=4)
    return model, lambda model: model(torch.randn(1, 4, 8, 8), torch.tensor([1]), torch.tensor([2])).sample


def unet():
    from diffusers import UNet2DConditionModel

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    model = UNet2DConditionModel(**blocks, block_out_channels=[32], layers_per_block=1, attention_head_dim=2)
    prompt = {"encoder_hidden_states": torch.randn(1, 7, 1280), "encoder_attention_mask": torch.arange(7)[None] < 5}
    return model, lambda model: model(torch.randn(1, 4, 4, 4), 1, **prompt).sample


def llama():
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = LlamaModel(LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=9))
    return model, lambda model: model(torch.randint(9, (2, 12))).last_hidden_state


results = {}
for build in (nanogpt, encoder, vit, dit, unet, llama):
    torch.manual_seed(0)
    model, call = build()
    with torch.profiler.profile() as profile:
        out = call(model)
        out.square().sum().backward()
        with torch.no_grad():
            results[build.__name__] = out, call(model.eval()), [weight.grad for weight in model.parameters()]
    theirs = ("_scaled_dot_product_flash", "_scaled_dot_product_attention_math", "_transform_bias_rescale")
    print(build.__name__, any(name in event.name for event in profile.events() for name in theirs))
torch.save(results, sys.argv[1])

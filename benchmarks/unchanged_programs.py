"""Programs that know nothing of flashtune: real models' widths, with few layers and random weights.

programs.py times them all. As a script this runs one, as in `flashtune bench -- python unchanged_programs.py t5`.
With no GPU they shrink to toys, which shows only that they run.
"""

import argparse
import random
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

Sizes = TypeVar("Sizes")
Step = Callable[[int], Tensor]  # The same number gives the same batch. The result is for comparing.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 8192 if DEVICE == "cuda" else 128  # cut along with the depth
# Where lengths change, so many neighbouring steps have the same batch but for a token or two of padding.
TWINS = 3


class Program(NamedTuple):
    build: Callable[[], Step]
    title: str
    package: str = "torch"
    is_compiled: bool = False
    lengths_change: bool = False
    has_dropout: bool = False


PROGRAMS: dict[str, Program] = {}


def program(name: str, title: str, package: str = "torch", **traits: bool) -> Callable[[Callable[[], Step]], Program]:
    return lambda build: PROGRAMS.setdefault(name, Program(build, title, package, **traits))


def sized(real: Sizes, toy: Sizes) -> Sizes:
    return real if DEVICE == "cuda" else toy


def made(build: Callable[[], nn.Module], dtype: torch.dtype | None = None) -> Any:
    with torch.device(DEVICE):
        return build().to(DEVICE, dtype)


def transformers_model(auto: str, kind: str, **fields: Any) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, **fields)
    return made(lambda: getattr(transformers, auto).from_config(config, dtype=torch.bfloat16))


def draw(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def tokens(*shape: int) -> Tensor:
    return torch.randint(5, VOCABULARY, shape, device=DEVICE)


autocast = partial(torch.autocast, DEVICE, torch.bfloat16)
compiled = partial(torch.compile, backend=sized("inductor", "aot_eager"))


def training(model: nn.Module, loss_of: Step, watched: str) -> Step:
    """The learning rate is 0, so the weights stay the same. A step gives the gradient of the first `watched` matrix."""
    matrix = next(weight for name, weight in model.named_parameters() if re.search(watched, name) and weight.ndim == 2)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0.0, fused=DEVICE == "cuda")

    def step(number: int) -> Tensor:
        loss_of(number).backward()
        gradient = matrix.grad
        optimizer.step()
        optimizer.zero_grad()
        return gradient

    return step


def inference(model: nn.Module, step: Step) -> Step:
    model.eval()
    return torch.no_grad()(step)


def padded(pool: Tensor, number: int, shortest: int, left: bool = False) -> dict[str, Tensor]:
    """A batch of rows of `pool`, padded to the longest. That length is another at each step, down to half the most."""
    (batch, most), (turn, twin) = pool.shape, divmod(number, TWINS)
    chance, longest = random.Random(turn), most - TWINS * (turn * 41 % (most // 2 // TWINS))
    others = [chance.randint(min(shortest, longest), longest) for _ in range(batch - 1)]
    mask = (torch.arange(longest - twin) < torch.tensor([longest, *others])[:, None]).long()
    mask = (mask.flip(1) if left else mask).to(DEVICE, non_blocking=True)
    return {"input_ids": pool[:, : longest - twin] * mask, "attention_mask": mask}


def document_lengths(number: int, total: int) -> list[int]:
    chance, lengths = random.Random(number // TWINS), list[int]()
    while room := total - sum(lengths):
        lengths.append(min(room, max(2, int(chance.lognormvariate(0, 0.9) * total / 12))))
    return lengths


def llama(*sizes: int) -> Any:
    names = "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size", "num_hidden_layers"
    fields = dict(zip(names, sized(sizes, (64, 4, 2, 64, 1)), strict=True))
    return transformers_model("AutoModelForCausalLM", "llama", max_position_embeddings=16384, pad_token_id=0, **fields)


@program("llama-pretrain", "Llama pretraining, 2 × 4,096", "transformers")
def llama_pretraining() -> Step:
    model, ids = llama(2048, 32, 8, 8192, 2), tokens(2, sized(4096, 32))
    return training(model, lambda _: model(ids, labels=ids, use_cache=False).loss, "q_proj")


@program("llama-packed", "Llama fine-tuning, 8,192 packed by `position_ids`", "transformers")
def llama_packed() -> Step:
    model, ids = llama(1536, 12, 2, 8960, 2), tokens(1, sized(8192, 48))

    def loss_of(number: int) -> Tensor:
        positions = torch.cat([torch.arange(length) for length in document_lengths(number, ids.shape[1])])[None]
        return model(ids, position_ids=positions.to(DEVICE, non_blocking=True), labels=ids, use_cache=False).loss

    return training(model, loss_of, "q_proj")


@program("gpt2", "GPT-2 fine-tuning with dropout, 4 × 512", "transformers", has_dropout=True)
def gpt2() -> Step:
    sizes = sized({"n_layer": 4}, {"n_layer": 1, "n_embd": 48, "n_head": 3})
    model = transformers_model("AutoModelForCausalLM", "gpt2", bos_token_id=1, eos_token_id=2, **sizes)
    ids = tokens(4, sized(512, 16))
    return training(model, lambda _: model(ids, labels=ids, use_cache=False).loss, "c_attn")


@program("t5", "T5-base fine-tuning, 16 × 512 padded", "transformers")
def t5() -> Step:
    names = "d_model", "d_kv", "d_ff", "num_layers", "num_heads"
    sizes = dict(zip(names, sized((768, 64, 3072, 3, 12), (32, 16, 32, 1, 2)), strict=True))
    model = transformers_model("AutoModelForSeq2SeqLM", "t5", dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    labels, batch = tokens(*sized((16, 128), (2, 8))), padded(tokens(*sized((16, 512), (2, 24))), 0, sized(100, 4))
    return training(model, lambda _: model(**batch, labels=labels, use_cache=False).loss, r"SelfAttention\.q")


@program("swin", "Swin-T training, 32 images", "timm")
def swin() -> Step:
    import timm

    batch, side = sized((32, 224), (1, 56))
    sizes = sized({"depths": (2, 2, 2, 2)}, {"depths": (2,), "num_heads": (3,), "embed_dim": 48})
    model = timm.create_model("swin_tiny_patch4_window7_224", img_size=side, drop_path_rate=0.0, **sizes).to(DEVICE)
    images, labels = draw(batch, 3, side, side), torch.randint(1000, (batch,), device=DEVICE)
    return training(model, autocast()(lambda _: functional.cross_entropy(model(images), labels)), "qkv")


@program("sdxl", "SDXL denoising, 2 images of 1,024²", "diffusers")
def sdxl() -> Step:
    from diffusers import UNet2DConditionModel

    side, text_width = sized((128, 2048), (8, 32))
    unet = partial(
        UNet2DConditionModel,
        block_out_channels=sized((320, 640, 1280), (32, 32, 32)),
        layers_per_block=1,
        transformer_layers_per_block=sized((1, 2, 2), (1, 1, 1)),
        attention_head_dim=sized((5, 10, 20), (2, 2, 2)),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=text_width,
        use_linear_projection=True,
    )
    return denoising(unet, draw(2, 4, side, side), draw(2, 77, text_width))


@program("wan", "Wan video denoising, 32,760 tokens", "diffusers")
def wan() -> Step:
    from diffusers import WanTransformer3DModel

    names = "num_attention_heads", "attention_head_dim", "ffn_dim", "num_layers"
    sizes = dict(zip(names, sized((12, 128, 8960, 2), (2, 24, 32, 1)), strict=True))
    latents = draw(1, 16, *sized((21, 60, 104), (2, 4, 4)))
    return denoising(partial(WanTransformer3DModel, **sizes), latents, draw(1, sized(512, 8), 4096))


def denoising(build: Callable[[], nn.Module], latents: Tensor, text: Tensor) -> Step:
    model, time = made(build, torch.bfloat16), torch.tensor([500], device=DEVICE)
    return inference(model, lambda _: model(latents, time, text).sample)


@program("nn-transformer", "nn.Transformer training, 16 × 512 padded")
def nn_transformer() -> Step:
    width, heads, layers, batch, length = sized((1024, 16, 2, 16, 512), (32, 2, 1, 2, 16))
    model = made(lambda: nn.Transformer(width, heads, layers, layers, 4 * width, dropout=0.0, batch_first=True))
    source, target, wanted = (draw(batch, length, width).float() for _ in range(3))
    padding = padded(tokens(batch, length), 0, length // 4)["attention_mask"] == 0
    masks = {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(length, device=DEVICE), "tgt_is_causal": True}
    masks |= {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    loss_of = autocast()(lambda _: functional.mse_loss(model(source, target, **masks).float(), wanted))
    return training(model, loss_of, "in_proj")


class Block(nn.Module):
    def __init__(self, width: int, heads: int, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.heads, self.attend = heads, attend
        self.norm, self.qkv, self.mix = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, mask: Any) -> Tensor:
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, 2))
        x = x + self.mix(self.attend(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width: int, heads: int, layers: int, length: int, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, width), nn.Parameter(torch.randn(length, width))
        self.blocks = nn.ModuleList(Block(width, heads, attend) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, ids: Tensor, mask: Any = None) -> Tensor:
        x = self.words(ids) + self.positions
        for block in self.blocks:
            x = block(x, mask)
        return functional.cross_entropy(self.head(x).flatten(0, 1), ids.roll(-1, 1).flatten())


def nanogpt(prepare: Callable[[Any], Any]) -> Step:
    def attend(q: Tensor, k: Tensor, v: Tensor, _: None) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    model = made(lambda: GPT(*sized((768, 12, 4, 1024), (32, 2, 1, 16)), attend))
    ids, run = tokens(*sized((12, 1024), (2, 16))), prepare(model)
    return training(model, autocast()(lambda _: run(ids)), "qkv")


program("nanogpt-eager", "nanoGPT training, 12 × 1,024")(partial(nanogpt, lambda model: model))
program("nanogpt-compiled", "nanoGPT training, compiled", is_compiled=True)(partial(nanogpt, compiled))


@program("flex", "GPT training on 32,768 packed by `flex_attention`, compiled", is_compiled=True)
def flex_documents() -> Step:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
        return flex_attention(q, k, v, block_mask=mask)

    length = sized(32768, 128)
    model = made(lambda: GPT(*sized((768, 6, 2), (32, 2, 1)), length, attend))
    ids, run, blocks_of = tokens(1, length), compiled(model), sized(compiled(create_block_mask), create_block_mask)
    document = torch.zeros(length, dtype=torch.int32, device=DEVICE)

    def same_document(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (document[query] == document[key])

    def loss_of(number: int) -> Tensor:
        lengths = torch.tensor(document_lengths(number, length))
        document.copy_(torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(lengths), non_blocking=True)
        mask = blocks_of(same_document, None, None, length, length, device=DEVICE)
        with autocast():
            return run(ids, mask)

    return training(model, loss_of, "qkv") if DEVICE == "cuda" else inference(model, loss_of)  # no backward on a CPU


@program("llama-padded", "Llama fine-tuning, 6 × 700 to 1,400 padded", "transformers", lengths_change=True)
def llama_padded() -> Step:
    model, pool = llama(1536, 12, 2, 8960, 3), tokens(*sized((6, 1400), (2, 32)))

    def loss_of(number: int) -> Tensor:
        batch = padded(pool, number, sized(100, 4))
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return model(**batch, labels=labels, use_cache=False).loss

    return training(model, loss_of, "q_proj")


@program("bert", "BERT embeddings, 32 × 192 to 384 padded", "transformers", lengths_change=True)
def bert() -> Step:
    toy = {"num_hidden_layers": 1, "hidden_size": 48, "num_attention_heads": 3, "intermediate_size": 48}
    model = transformers_model("AutoModel", "bert", **sized({"num_hidden_layers": 4}, toy))
    pool = tokens(*sized((32, 384), (2, 24)))

    def embed(number: int) -> Tensor:
        batch = padded(pool, number, sized(16, 4))
        weights = batch["attention_mask"][..., None]
        return (model(**batch).last_hidden_state * weights).sum(1) / weights.sum(1)

    return inference(model, embed)


@program("generate", "Llama's `generate`, 24 tokens after 8 × 1,000 to 2,000", "transformers", lengths_change=True)
def generate() -> Step:
    model, pool, new = llama(3072, 24, 8, 8192, 4), tokens(*sized((8, 2000), (2, 24))), sized(24, 3)
    options = {"max_new_tokens": new, "min_new_tokens": new, "return_dict_in_generate": True, "output_logits": True}

    def first_logits(number: int) -> Tensor:
        return model.generate(**padded(pool, number, sized(300, 4), left=True), **options).logits[0]

    return inference(model, first_logits)


def build(name: str) -> Step:
    torch.manual_seed(0)
    return PROGRAMS[name].build()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=PROGRAMS)
    parser.add_argument("--steps", type=int, default=40)
    given = parser.parse_args()
    step = build(given.name)
    for turn in range(given.steps):
        step(TWINS * turn)

"""Time a training step and an inference step of several models, with the switch and without. Needs a GPU and timm."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import timm
import torch
from report import Row, report
from torch import nn
from transformers import AutoModel, BertConfig, GPT2Config, LlamaConfig

import flashtune

Step = Callable[[], object]
ROUNDS, SECONDS = 21, 0.02


def models() -> Iterator[tuple[str, nn.Module, tuple[Any, ...]]]:
    def language(config: Any, batch: int, tokens: int, dtype: torch.dtype) -> tuple[nn.Module, tuple[Any, ...]]:
        return AutoModel.from_config(config, dtype=dtype), (torch.randint(1000, (batch, tokens)),)

    half, sizes = torch.bfloat16, {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
    yield "GPT-2, 16 × 1,024", *language(GPT2Config(), 16, 1024, half)
    yield "tiny GPT-2, 2 × 64", *language(GPT2Config(n_embd=128, n_head=2, n_layer=4), 2, 64, half)
    yield "Llama of 2 layers, 2 × 8,192", *language(LlamaConfig(**sizes, num_hidden_layers=2), 2, 8192, half)
    yield "BERT-base in fp32, 8 × 256", *language(BertConfig(), 8, 256, torch.float32)
    vit = timm.create_model("vit_base_patch16_224").to(half)
    yield "ViT-B/16, 128 images", vit, (torch.randn(128, 3, 224, 224, dtype=half),)
    for name, width, batch, tokens in (("encoder", 1024, 16, 2048), ("tiny encoder", 128, 2, 32)):
        layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True, dtype=half)
        padding = torch.arange(tokens) >= torch.linspace(tokens / 4, tokens, batch)[:, None]
        inputs = torch.randn(batch, tokens, width, dtype=half), None, padding
        yield f"padded {name}, {batch} × {tokens:,}", nn.TransformerEncoder(layer, 2), inputs


def seconds(step: Step, count: int) -> float:
    step()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / count


def without_and_with(name: str, step: Step) -> Row:
    """The two take turns."""
    count, times = max(1, round(SECONDS / seconds(step, 1))), {flashtune.enable: [], flashtune.disable: []}
    for turn in [*times] * ROUNDS:
        turn()
        times[turn].append(seconds(step, count))
    on, off = (1e3 * statistics.median(found) for found in times.values())
    return {f"{name}, without": round(off, 2), f"{name}, with": round(on, 2)}


def compare(name: str, model: nn.Module, inputs: tuple[Any, ...]) -> Row:
    def train() -> None:
        model.zero_grad()
        out = model(*inputs)
        getattr(out, "last_hidden_state", out).sum().backward()

    training = without_and_with("training", train)
    model.eval()
    with torch.no_grad():
        return {"model, batch × tokens": name, **training, **without_and_with("inference", lambda: model(*inputs))}


def rows() -> Iterator[Row]:
    made = models()
    while True:
        with torch.device("cuda"):
            chosen = next(made, None)
        if chosen is None:
            return
        yield compare(*chosen)


if __name__ == "__main__":
    report("Milliseconds for a step, in bf16 unless stated.", rows(), ["transformers", "timm"])

"""Time transformers models with flashtune, sdpa and eager attention: a training step, `generate` and `generate_batch`.

Weights are random. Padded batches have lengths spread evenly from a quarter to the whole.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from report import Row, report
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    BertConfig,
    ContinuousBatchingConfig,
    GenerationConfig,
    GPT2Config,
    LlamaConfig,
    MistralConfig,
)

import flashtune.hf  # noqa: F401  (registers "ftune")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DECODER: dict[str, Any] = {"num_hidden_layers": 4, "hidden_size": 2048, "intermediate_size": 8192}
DECODER |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 16384}
MODELS = {  # title, config, batch, tokens, whether padded, whether eager attention fits in memory
    "gpt2": ("GPT-2", GPT2Config(), 16, 1024, False, True),
    "bert-padded": ("BERT-base, padded", BertConfig(), 64, 512, True, True),
    "llama": ("Llama", LlamaConfig(**DECODER), 2, 8192, False, False),
    "llama-padded": ("Llama, padded", LlamaConfig(**DECODER), 4, 4096, True, False),
    "mistral": ("Mistral, window 4,096", MistralConfig(**DECODER, sliding_window=4096), 1, 16384, False, False),
}


def batch_of(batch: int, tokens: int, padded: bool) -> dict[str, torch.Tensor]:
    lengths = torch.linspace(tokens / 4, tokens, batch, device=DEVICE)[:, None]
    mask = {"attention_mask": (torch.arange(tokens, device=DEVICE) < lengths).long()} if padded else {}
    return {"input_ids": torch.randint(1000, (batch, tokens), device=DEVICE), **mask}


def race(model: Any, work: Callable[[], object], kinds: list[str], rounds: int) -> dict[str, float]:
    """Median seconds. The implementations take turns on the same weights, after a round that warms them up."""
    times: dict[str, list[float]] = {kind: [] for kind in kinds}
    for kind in kinds * (rounds + 1):
        model.set_attn_implementation(kind)
        began = time.perf_counter()
        work()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times[kind].append(time.perf_counter() - began)
    return {kind.replace("ftune", "flashtune"): statistics.median(found[1:]) for kind, found in times.items()}


def time_training(name: str, shrink: int, rounds: int) -> Row:
    title, config, batch, tokens, padded, with_eager = MODELS[name]
    with torch.device(DEVICE):
        model = AutoModel.from_config(config, dtype=torch.bfloat16).train()
    batch, tokens = max(batch // shrink, 1), tokens // shrink
    inputs = batch_of(batch, tokens, padded)

    def step() -> None:
        model.zero_grad()
        model(**inputs).last_hidden_state.sum().backward()

    times = race(model, step, ["ftune", "sdpa", *["eager"] * with_eager], rounds)
    return {"model": f"{title}, {batch} × {tokens:,}", "unit": "ms", **{k: round(1e3 * t, 1) for k, t in times.items()}}


def rates(title: str, tokens: int, times: dict[str, float]) -> Row:
    return {"model": title, "unit": "tokens/s", **{kind: round(tokens / seconds) for kind, seconds in times.items()}}


def time_generation(batch: int, prompt: int, new: int, rounds: int) -> Row:
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(MODELS["llama"][1], dtype=torch.bfloat16).eval()
    inputs = {name: tensor.flip(1) for name, tensor in batch_of(batch, prompt, True).items()}
    options = {"min_new_tokens": new, "max_new_tokens": new, "do_sample": False, "pad_token_id": 0}
    times = race(model, lambda: model.generate(**inputs, **options), ["ftune", "sdpa"], rounds)
    return rates(
        f"Llama's `generate`, {new} tokens after {batch} padded prompts of up to {prompt:,}", batch * new, times
    )


def time_batching(requests: int, prompt: int, new: int, rounds: int) -> Row:
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(MODELS["llama"][1], dtype=torch.bfloat16).eval()
    prompts = [torch.randint(1000, (int(n),)).tolist() for n in torch.linspace(prompt / 4, prompt, requests)]
    settings = GenerationConfig(max_new_tokens=new, do_sample=False, eos_token_id=-1, pad_token_id=0)
    limits = ContinuousBatchingConfig(max_batch_tokens=prompt, num_blocks=requests * ((prompt + new) // 256 + 2))
    limits.auto_switch_to_flash = False  # or "sdpa" would become flash-attn, where that is installed
    work = partial(model.generate_batch, prompts, settings, limits, progress_bar=False)
    times = race(model, work, ["ftune", "sdpa"], rounds)
    return rates(f"Llama's `generate_batch`, {requests} such prompts", requests * new, times)


def rows(names: list[str], shrink: int, rounds: int) -> Iterator[Row]:
    prompt, new = 2048 // shrink, max(64 // shrink, 2)
    for name in names:
        if name == "generate":
            yield time_generation(8, prompt, new, rounds)
        elif name == "generate_batch":
            yield time_batching(max(64 // shrink, 2), prompt, new, rounds)
        else:
            yield time_training(name, shrink, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*MODELS, "generate", "generate_batch"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--shrink", type=int, default=1, help="divide batch sizes and lengths by this")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    caption = "Forward plus backward in train mode, by batch × tokens; and generation."
    report(caption, rows(given.only, given.shrink, given.rounds), ["transformers"])

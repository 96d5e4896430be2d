"""Time transformers models with flashtune, sdpa and eager attention: a training step, `generate` and `generate_batch`.

Weights are random. Padded batches have lengths spread evenly from a quarter to the whole.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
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
MODELS = {  # config, batch, tokens, whether padded, whether eager attention fits in memory
    "gpt2": (GPT2Config(), 16, 1024, False, True),
    "bert-padded": (BertConfig(), 64, 512, True, True),
    "llama": (LlamaConfig(**DECODER), 2, 8192, False, False),
    "llama-padded": (LlamaConfig(**DECODER), 4, 4096, True, False),
    "mistral": (MistralConfig(**DECODER, sliding_window=4096), 1, 16384, False, False),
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
    return {kind: statistics.median(found[1:]) for kind, found in times.items()}


def time_training(name: str, shrink: int, rounds: int) -> None:
    config, batch, tokens, padded, with_eager = MODELS[name]
    with torch.device(DEVICE):
        model = AutoModel.from_config(config, dtype=torch.bfloat16).train()
    inputs = batch_of(max(batch // shrink, 1), tokens // shrink, padded)

    def step() -> None:
        model.zero_grad()
        model(**inputs).last_hidden_state.sum().backward()

    times = race(model, step, ["ftune", "sdpa", *["eager"] * with_eager], rounds)
    print(name, *(f"{kind} {1e3 * t:.1f} ms ({t / times['ftune']:.2f}×)" for kind, t in times.items()), sep="  ")


def time_generation(batch: int, prompt: int, new: int, rounds: int) -> None:
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(MODELS["llama"][0], dtype=torch.bfloat16).eval()
    inputs = {name: tensor.flip(1) for name, tensor in batch_of(batch, prompt, True).items()}
    options = {"min_new_tokens": new, "max_new_tokens": new, "do_sample": False, "pad_token_id": 0}
    times = race(model, lambda: model.generate(**inputs, **options), ["ftune", "sdpa"], rounds)
    print(
        f"generate, llama, {batch} × {prompt} padded",
        *(f"{kind} {batch * new / t:.0f} tokens/s" for kind, t in times.items()),
        sep="  ",
    )


def time_batching(requests: int, prompt: int, new: int, rounds: int) -> None:
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(MODELS["llama"][0], dtype=torch.bfloat16).eval()
    prompts = [torch.randint(1000, (int(n),)).tolist() for n in torch.linspace(prompt / 4, prompt, requests)]
    settings = GenerationConfig(max_new_tokens=new, do_sample=False, eos_token_id=-1, pad_token_id=0)
    limits = ContinuousBatchingConfig(max_batch_tokens=prompt, num_blocks=requests * ((prompt + new) // 256 + 2))
    limits.auto_switch_to_flash = False  # or "sdpa" would become flash-attn, where that is installed
    work = partial(model.generate_batch, prompts, settings, limits, progress_bar=False)
    times = race(model, work, ["ftune", "sdpa"], rounds)
    rates = (f"{kind} {requests * new / t:.0f} tokens/s" for kind, t in times.items())
    print(f"generate_batch, llama, {requests} prompts of up to {prompt}", *rates, sep="  ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*MODELS, "generate", "generate_batch"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--shrink", type=int, default=1, help="divide batch sizes and lengths by this")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    for chosen in given.only:
        if chosen == "generate":
            time_generation(8, 2048 // given.shrink, max(64 // given.shrink, 2), given.rounds)
        elif chosen == "generate_batch":
            time_batching(max(64 // given.shrink, 2), 2048 // given.shrink, max(64 // given.shrink, 2), given.rounds)
        else:
            time_training(chosen, given.shrink, given.rounds)

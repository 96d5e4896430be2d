"""Log-probabilities and step times of a real vLLM engine, with flashtune and with FlashAttention. Needs a Hopper GPU.

    python benchmarks/vllm_engine.py [--only llama,fp8,sinks,mla]

The models have four layers and random weights. Each engine runs in a process of its own, with no network. The exit
status is 1 if the log-probabilities differ by more than rounding explains, or if a request had to compile a kernel.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple
from unittest import mock

import torch
from report import Row, report
from vllm_offline import start_engine

from flashtune.integrations.vllm import backend_name, register
from flashtune.runtime import ahead

VOCABULARY, CHUNK, SEQUENCES = 4096, 8192, 64
CHECKED_LENGTHS, CHECKED_TOKENS = (1, 2, 15, 16, 17, 33, 100, 257, 700, 2048, 8300), 24
LOADS = {"unrelated": (64, 2048, 1), "shared": (4, 8192, 16)}  # prompts, their length, and samples of each
TIMED_TOKENS = 256
MOST_GAP = 0.03  # in the mean, between two back ends in bf16
MOST_FP8_ERROR = 1.5  # against a bf16 cache, as a multiple of FlashAttention's

SHARED = {"vocab_size": VOCABULARY, "num_hidden_layers": 4, "max_position_embeddings": 16384}
LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
# Every token takes both experts, so that rounding cannot change its route.
GPT_OSS = {"num_local_experts": 2, "num_experts_per_tok": 2}
DEEPSEEK = {"hidden_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 16, "first_k_dense_replace": 4}


class Model(NamedTuple):
    architecture: str
    config: dict[str, int]
    cache: str = "auto"
    peer: str = "FLASH_ATTN"


MODELS = {
    "llama": Model("LlamaForCausalLM", LLAMA),
    "fp8": Model("LlamaForCausalLM", LLAMA, cache="fp8"),
    "sinks": Model("GptOssForCausalLM", GPT_OSS),  # with a window in every other layer
    "mla": Model("DeepseekV3ForCausalLM", DEEPSEEK, peer="FLASH_ATTN_MLA"),
}


def save(model: Model, folder: str) -> None:
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, model.architecture)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        built = kind(kind.config_class(**SHARED | model.config))
    for name, weight in built.named_parameters():
        if name.endswith("sinks"):  # They start near 0, where leaving them out would hardly show.
            weight.data.normal_(4, 1)
    built.bfloat16().save_pretrained(folder)


def generate(engine: Any, lengths: list[int], seed: str, tokens: int, **sampling: Any) -> list[Any]:
    from vllm import SamplingParams

    draw = random.Random(seed)
    prompts = [{"prompt_token_ids": draw.choices(range(3, VOCABULARY), k=length)} for length in lengths]
    settings = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **sampling)
    return engine.generate(prompts, settings, use_tqdm=False)


def best_tokens(engine: Any) -> list[list[dict[int, float]]]:
    """Each sequence's best five at each greedy step. The second time, the prompts are in the prefix cache."""
    results = [generate(engine, [*CHECKED_LENGTHS], "check", CHECKED_TOKENS, temperature=0, logprobs=5) for _ in "12"]
    return [
        [{token: entry.logprob for token, entry in step.items()} for step in result.outputs[0].logprobs]
        for result in results[0] + results[1]
    ]


def step_ms(engine: Any, load: str) -> float:
    """The GPU's time for a decoding step's graph. So small a model would otherwise show the time of vLLM's Python."""
    prompts, length, samples = LOADS[load]
    replay, events = torch.cuda.CUDAGraph.replay, []

    def timed(graph: torch.cuda.CUDAGraph) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        replay(graph)
        end.record()
        events.append((start, end))

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed):
        generate(engine, [length] * prompts, load, TIMED_TOKENS, n=samples, temperature=1)
    torch.cuda.synchronize()
    return median(start.elapsed_time(end) for start, end in events)


def run_engine(folder: str, backend: str, cache: str) -> dict[str, Any]:
    register()  # for a checkout that is not installed
    graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [16, 32, SEQUENCES]}
    engine = start_engine(
        folder,
        attention_backend=backend_name() if backend == "flashtune" else backend,
        kv_cache_dtype=cache,
        enable_prefix_caching=True,
        max_model_len=CHUNK + 512,
        max_num_seqs=SEQUENCES,
        max_num_batched_tokens=CHUNK,
        kv_cache_memory_bytes=2**32,
        gpu_memory_utilization=0.2,
        compilation_config=graphs,
        kernel_config={"enable_flashinfer_autotune": False},
    )
    with mock.patch.object(ahead, "start", wraps=ahead.start) as misses:
        found = {"best": best_tokens(engine)} | {load: step_ms(engine, load) for load in LOADS}
    return found | {"compiled": misses.call_count}


def in_a_process(folder: str, backend: str, cache: str) -> dict[str, Any]:
    environment = os.environ | {
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_USE_DEEP_GEMM": "0",
    }  # they compile for minutes
    command = [sys.executable, __file__, "--engine", folder, backend, cache]
    subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
    return json.loads(Path(folder, "result.json").read_text())


def mean_gap(one: dict[str, Any], other: dict[str, Any]) -> float:
    """Rounding may turn a near tie, so a sequence counts up to the first token at which the two part."""
    gaps = []
    for sequences in zip(one["best"], other["best"], strict=True):
        for a, b in zip(*sequences, strict=True):
            gaps += [abs(a[token] - b[token]) for token in a.keys() & b.keys()] or [MOST_GAP * 100]
            if max(a, key=a.get) != max(b, key=b.get):
                break
    return fmean(gaps)


def compared(name: str) -> Row:
    model = MODELS[name]
    with tempfile.TemporaryDirectory() as folder:
        save(model, folder)
        theirs, ours = (in_a_process(folder, backend, model.cache) for backend in (model.peer, "flashtune"))
        is_close = mean_gap(ours, theirs) < MOST_GAP
        if model.cache != "auto":  # FlashAttention also rounds Q and P to FP8, so the two differ by more.
            exact = in_a_process(folder, model.peer, "auto")
            is_close = mean_gap(ours, exact) < MOST_FP8_ERROR * mean_gap(theirs, exact)
    row: Row = {"model": name, "mean gap in log-probability": round(mean_gap(ours, theirs), 4)}
    for load in LOADS:
        row |= {f"{load}, ms": round(ours[load], 3), f"{load}, speed-up": round(theirs[load] / ours[load], 2)}
    verdict = "wrong" if not is_close else "compiled late" if ours["compiled"] else "ok"
    return row | {"verdict": verdict}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", type=lambda text: text.split(","), default=[*MODELS], metavar="MODELS")
    parser.add_argument("--engine", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.engine:
        Path(arguments.engine[0], "result.json").write_text(json.dumps(run_engine(*arguments.engine)))
        os._exit(0)  # An orderly end of the process groups is slow, and can hang.
    if unknown := set(arguments.only) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)!r}; choose from {', '.join(MODELS)}")
    verdicts = []

    def rows() -> Iterator[Row]:
        for row in map(compared, arguments.only):
            verdicts.append(row["verdict"])
            yield row

    report("A decoding step in vLLM, and the speed-up over FlashAttention.", rows(), ["vllm"])
    return int(set(verdicts) != {"ok"})


if __name__ == "__main__":
    sys.exit(main())

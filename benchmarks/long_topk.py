"""Time top-k attention beside the dense kernels at 128k tokens, and train one layer of DeepSeek V3.2 at 64k."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from report import Row, report

from flashtune.bench.run import release
from flashtune.bench.suites import SUITES
from flashtune.measure.inputs import make_inputs
from flashtune.measure.timing import race
from flashtune.measure.work import flashtune_work
from flashtune.runtime.passes import Policy


def beside_dense(tokens: int) -> Iterator[Row]:
    for case in SUITES["topk"]:
        if case.problem.pass_ == "backward" and not case.problem.is_latent:
            sparse = replace(case.problem, queries=tokens, keys=tokens)
            dense = replace(sparse, topk=0, topk_block=1, topk_per_head=False)
            times = {}
            for name, problem in {
                "dense": dense,
                "random": sparse,
                "overlapping": replace(sparse, overlap=0.9),
            }.items():
                work = flashtune_work([make_inputs(problem, "cuda")], Policy(), with_forward=True)
                times[name] = race({name: work}, rounds=2)[name].microseconds / 1e3
                del work
                release(compiled=False)
            row: Row = {"shape": case.title, **{f"{name}, ms": round(time, 1) for name, time in times.items()}}
            yield row | {"dense over random, ×": round(times["dense"] / times["random"], 2)}


def one_layer(tokens: int) -> Iterator[Row]:
    """The attention layer of transformers' default config, with its projections and its indexer."""
    from transformers import AutoConfig, AutoModel

    from flashtune.hf import enable

    config = AutoConfig.for_model("deepseek_v32", num_hidden_layers=1, vocab_size=256)
    with torch.device("cuda"):
        model = enable(AutoModel.from_config(config, dtype=torch.bfloat16))
    states = torch.randn(1, tokens, config.hidden_size, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    counts = torch.arange(tokens + 1, device="cuda")[None]  # of the real tokens before each position
    attend = partial(model.layers[0].self_attn, states, model.rotary_emb(states, counts[:, :-1]), counts)
    torch.cuda.reset_peak_memory_stats()
    time = race({"step": lambda: attend()[0].sum().backward()}, rounds=2)["step"].microseconds / 1e3
    yield {"tokens": tokens, "ms": round(time), "peak, GiB": round(torch.cuda.max_memory_allocated() / 2**30, 1)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", action="store_true", help="train the layer, in place of the comparison")
    parser.add_argument("--tokens", type=int, help="another length")
    options = parser.parse_args()
    if options.layer:
        caption = "Forward plus backward of one attention layer of DeepSeek V3.2, in bf16."
        report(caption, one_layer(options.tokens or 2**16), ["transformers"])
    else:
        tokens = options.tokens or 2**17
        report(f"Forward plus backward over {tokens:,} causal tokens, in bf16.", beside_dense(tokens))

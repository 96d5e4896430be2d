"""What `trace`'s recorder adds to a training step of GPT-2 on a GPU. Steps with it and without take turns."""

import os
import tempfile
import time
from contextlib import ExitStack
from statistics import median
from typing import Any

import torch
from report import Row, report

from flashtune.program import TRACE_VARIABLE

ROUNDS, STEPS = 7, 5


def compare(model: Any, optimizer: torch.optim.Optimizer, batch: int, length: int, attention: str) -> Row:
    from flashtune.trace import hooks

    model.set_attn_implementation(attention)
    tokens = torch.randint(1000, (batch, length), device=model.device)

    def milliseconds() -> float:
        began = time.perf_counter()
        for _ in range(STEPS):
            optimizer.zero_grad()
            (loss := model(tokens, labels=tokens).loss).backward()
            optimizer.step()
        loss.item()
        return 1e3 * (time.perf_counter() - began) / STEPS

    plain, traced = [], []
    for _ in range(ROUNDS):
        plain.append(milliseconds())
        with ExitStack() as undo:
            hooks.watch_pytorch(undo)
            milliseconds()  # A program's first calls are watched more closely than the rest.
            traced.append(milliseconds())
    without, with_it = median(plain[1:]), median(traced[1:])
    figures = {"without": without, "traced": with_it, "added, %": 100 * (with_it / without - 1)}
    size = f"{batch} × {length:,}" + ", written out" * (attention == "eager")
    return {"batch × tokens": size, **{name: round(value, 1) for name, value in figures.items()}}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ[TRACE_VARIABLE] = folder
        from flashtune.trace import hooks

        with ExitStack() as undo:  # As in a traced program, the hook is there before the libraries are imported.
            hooks.watch_pytorch(undo)
            from transformers import GPT2Config, GPT2LMHeadModel
        with torch.device("cuda"):
            gpt2 = GPT2LMHeadModel(GPT2Config()).bfloat16()
        adam = torch.optim.AdamW(gpt2.parameters(), fused=True)
        cases = (16, 1024, "sdpa"), (4, 1024, "sdpa"), (2, 256, "sdpa"), (2, 256, "eager")
        rows = (compare(gpt2, adam, *case) for case in cases)
        report("Milliseconds for a training step of GPT-2.", rows, ["transformers"])

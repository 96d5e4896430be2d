"""Programs with one cause of slowness each. With no argument, it checks `trace`'s advice on them, on a GPU.

python benchmarks/planted.py
python benchmarks/planted.py CAUSE [followed]
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from report import Row, report
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

Step = Callable[[], object]
CAUSES = {
    "causal": "a dense causal mask",
    "pack": "heavy padding",
    "graph": "a decoding loop that waits for the host",
    "nothing": "nothing to gain",
}
ON_GPU = torch.cuda.is_available()
DEVICE, TOKENS, CALLS = ("cuda", 4096, 600) if ON_GPU else ("cpu", 64, 3)


def draw(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def causal(followed: bool) -> Step:
    q, mask = draw(4, 16, TOKENS, 128), torch.ones(TOKENS, TOKENS, device=DEVICE).mul(-torch.inf).triu(1).bfloat16()
    return (lambda: sdpa(q, q, q, is_causal=True)) if followed else lambda: sdpa(q, q, q, mask)


def pack(followed: bool) -> Step:
    lengths = torch.tensor([TOKENS] + [TOKENS // 8] * 7, device=DEVICE)
    q, real = draw(8, 8, TOKENS, 64), torch.arange(TOKENS, device=DEVICE) < lengths[:, None]
    if not followed:
        return lambda: sdpa(q, q, q, real[:, None, None])
    from flashtune import flash_attn_varlen_func

    rows, starts = q.transpose(1, 2)[real], torch.cat([lengths[:1] * 0, lengths.cumsum(0)]).int()
    return lambda: flash_attn_varlen_func(rows, rows, rows, starts, starts, TOKENS, TOKENS)


def graph(followed: bool) -> Step:
    start, weight, cache = draw(1, 512), draw(512, 512) / 23, draw(1, 8, 256, 64)

    def token() -> None:
        x = start
        for _ in range(12):
            x = x + sdpa((x @ weight).view(1, 8, 1, 64), cache, cache).view(1, 512)
            for _ in range(4):
                x = torch.nn.functional.layer_norm(x + torch.nn.functional.gelu(x @ weight), [512])

    token()
    if not followed:
        return token
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        token()
    return captured.replay


def nothing(followed: bool) -> Step:
    from flashtune import flash_attn_func

    q, k = draw(4, TOKENS, 32, 128), draw(4, TOKENS, 8, 128)
    return lambda: flash_attn_func(q, k, k, causal=True)


def run(cause: str, followed: str = "") -> None:
    step = globals()[cause](bool(followed))
    for calls in (1, CALLS):
        began = time.perf_counter()
        for _ in range(calls):
            step()
        if ON_GPU:
            torch.cuda.synchronize()
    print(time.perf_counter() - began)


def check() -> Iterator[Row]:
    def output(*arguments: str) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            return json.loads(subprocess.check_output([sys.executable, *arguments], cwd=folder))

    for cause, title in CAUSES.items():
        program = str(Path(__file__).resolve()), cause
        advice = output("-m", "flashtune", "trace", "--json", "--", sys.executable, *program)["advice"]
        row: Row = {"cause": title, "first advice": f"`{advice[0]['kind']}`" if advice else "none"}
        if advice:
            row["predicted"] = round((advice[0]["saves_us"] or 0) / 1e6, 2)
            row["saved"] = round(output(*program) - output(*program, "followed"), 2)
        yield row


if __name__ == "__main__":
    if sys.argv[1:]:
        run(*sys.argv[1:])
    else:
        report("The first advice on programs with a planted cause, and the seconds that following it saves.", check())

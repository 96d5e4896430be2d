"""Programs with one cause of slowness each, and a check of `trace`'s advice on them, on a GPU.

python benchmarks/planted.py                   checks them all
python benchmarks/planted.py --only CAUSE...   checks some
python benchmarks/planted.py CAUSE [followed]  runs one
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import torch
from report import Row, report
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

Step = Callable[[], object]
CAUSES = {
    "causal": "a dense causal mask",
    "pack": "heavy padding",
    "graph": "a decoding loop that waits for the host",
    "einsum": "attention written with einsum",
    "multi_head": "nn.MultiheadAttention with its default `need_weights`",
    **({"swin": "timm's Swin"} if find_spec("timm") else {}),
    "nothing": "nothing to gain",
}
ON_GPU = torch.cuda.is_available()
DEVICE, TOKENS, CALLS = ("cuda", 4096, 600) if ON_GPU else ("cpu", 64, 3)
FEWER_CALLS = {"einsum": 60, "multi_head": 60, "swin": 30} if ON_GPU else {}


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


def einsum(followed: bool) -> Step:
    q, k, v = (draw(8, TOKENS // 2, 16, 64).requires_grad_() for _ in range(3))
    hidden, d_out = torch.ones(TOKENS // 2, TOKENS // 2, dtype=torch.bool, device=DEVICE).triu(1), torch.randn_like(q)

    def written() -> Tensor:
        scores = (torch.einsum("bqhd,bkhd->bhqk", q, k) / 8).masked_fill(hidden, -torch.inf)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)

    def fused() -> Tensor:
        return sdpa(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True).transpose(1, 2)

    return lambda: torch.autograd.grad((fused if followed else written)().contiguous(), (q, k, v), d_out)


def multi_head(followed: bool) -> Step:
    layer = torch.nn.MultiheadAttention(512, 8, 0.1, batch_first=True, device=DEVICE, dtype=torch.bfloat16)
    x = draw(16, TOKENS // 2, 512)
    return lambda: layer(x, x, x, need_weights=not followed)[0].backward(x)


def swin(followed: bool) -> Step:
    import timm

    timm.layers.set_fused_attn(True, experimental=followed)
    batch, side = (32, 384) if ON_GPU else (1, 96)
    model = timm.create_model("swin_base_patch4_window12_384", img_size=side, depths=(2, 2), num_heads=(4, 8))
    model, images = model.to(DEVICE), draw(batch, 3, side, side).float()

    def step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
            loss = model(images).sum()
        loss.backward()

    return step


def nothing(followed: bool) -> Step:
    from flashtune import flash_attn_func

    q, k = draw(4, TOKENS, 32, 128), draw(4, TOKENS, 8, 128)
    return lambda: flash_attn_func(q, k, k, causal=True)


def seconds(cause: str, followed: str = "") -> float:
    step = globals()[cause](bool(followed))
    for calls in (1, FEWER_CALLS.get(cause, CALLS)):
        began = time.perf_counter()
        for _ in range(calls):
            step()
        if ON_GPU:
            torch.cuda.synchronize()
    return time.perf_counter() - began


def check(causes: list[str]) -> Iterator[Row]:
    """All are traced before this process uses the GPU, which `trace` would take for a disturbance."""
    first_advice = {}
    for cause in causes:
        command = "-m", "flashtune", "trace", "--json", "--", sys.executable, str(Path(__file__).resolve()), cause
        with tempfile.TemporaryDirectory() as folder:
            traced = json.loads(subprocess.check_output([sys.executable, *command], cwd=folder))
        first_advice[cause] = next(iter(traced["advice"]), None)
    for cause, advice in first_advice.items():
        row: Row = {"cause": CAUSES[cause], "first advice": f"`{advice['kind']}`" if advice else "none"}
        if advice:
            row["predicted"] = round((advice["saves_us"] or 0) / 1e6, 2)
            row["saved"] = round(seconds(cause) - seconds(cause, "followed"), 2)
        yield row


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] != "--only":
        print(seconds(*sys.argv[1:]))
    elif unknown := set(sys.argv[2:]) - CAUSES.keys():
        sys.exit(f"cannot run {', '.join(unknown)}; expected some of {', '.join(CAUSES)} (swin needs timm)")
    else:
        caption = "The first advice on programs with a planted cause, and the seconds that following it saves."
        report(caption, check(sys.argv[2:] or list(CAUSES)))

"""The error of FP8 attention against float64, beside FlashAttention-3's if that is installed. Needs a Hopper GPU."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator

import torch
from report import Row, report
from torch import Tensor

BATCH, TOKENS, HEADS, DIMS = 2, 2048, 4, (64, 128, 256)
FA3 = "flash_attn_interface"
MODULES = {"flashtune": "flashtune"} | ({"fa3": FA3} if importlib.util.find_spec(FA3) else {})
INPUTS: dict[str, Callable[[Tensor], Tensor]] = {  # of Q, K and V stacked
    "unit normals": lambda x: x,
    "with a normal of deviation 10 added to one element in 1,000": lambda x: (
        x + 10 * torch.randn_like(x) * (torch.rand_like(x) < 1e-3)
    ),
    "with scores 8 times as large": lambda x: torch.cat([8 * x[:1], x[1:]]),
}


def errors(qkv: Tensor) -> list[float]:
    """For each module, the norm of its difference from float64 on the dequantised inputs, over the result's norm."""
    descale = qkv.abs().amax((2, 4), keepdim=True) / 448
    quantised = (qkv / descale).clamp(-448, 448).to(torch.float8_e4m3fn)
    q, k, v = (quantised.double() * descale).transpose(2, 3)
    exact = ((q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v).transpose(1, 2)
    descales = {f"{name}_descale": one.view(BATCH, HEADS) for name, one in zip("qkv", descale, strict=True)}
    outs = [importlib.import_module(name).flash_attn_func(*quantised, **descales) for name in MODULES.values()]
    return [float((out - exact).norm() / exact.norm()) for out in outs]


def rows() -> Iterator[Row]:
    for kind, shape in INPUTS.items():
        by_dim = [errors(shape(torch.randn(3, BATCH, TOKENS, HEADS, dim, device="cuda"))) for dim in DIMS]
        worst = map(max, zip(*by_dim, strict=True))
        yield {"inputs": kind, **{name: round(100 * error, 2) for name, error in zip(MODULES, worst, strict=True)}}


if __name__ == "__main__":
    torch.manual_seed(0)
    report("The error in percent, over 2 × 2k tokens, at the worst of head dims 64, 128 and 256.", rows())

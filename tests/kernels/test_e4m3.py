"""An FP8 cache means the same whether the card converts it in hardware or in software."""

from dataclasses import replace

import pytest
import torch

from flashtune import flash_attn_with_kvcache
from flashtune.runtime import dispatch

FP8, ON_GPU = torch.float8_e4m3fn, torch.cuda.is_available()
WHERE = "cuda" if ON_GPU else "cpu"
EVERY_VALUE = torch.arange(256, dtype=torch.uint8).view(FP8).float()


@pytest.fixture(params=["as it is", "without FP8"], autouse=True)
def card(request, monkeypatch):
    if request.param == "without FP8":
        monkeypatch.setenv("FLASHTUNE_EMULATE", "rtx3090")
        monkeypatch.setattr(dispatch, "INTERPRETER", replace(dispatch.INTERPRETER, capability=86))
    elif not ON_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_value_is_read_exactly(dtype):
    v = EVERY_VALUE.view(4, 1, 1, 64).to(WHERE, FP8)
    out = flash_attn_with_kvcache(torch.zeros_like(v, dtype=dtype), torch.zeros_like(v), v)
    torch.testing.assert_close(out.float(), v.float(), atol=0, rtol=0, equal_nan=True)


def test_appending_rounds_to_the_nearest_and_ties_to_even():
    finite = EVERY_VALUE[:127]
    ties = (finite[:-1] + finite[1:]) / 2
    values = torch.cat([finite, ties, ties * 1.002, ties * 0.998, torch.tensor([1e-7, 449, 6e4, 1e9, 1e-3, 0, 0])])
    new = torch.stack([values, -values]).view(1, 16, 1, 64).to(WHERE, torch.float16)
    new[0, -1, 0, -1] = float("nan")
    k, v = (torch.zeros(1, 16, 1, 64, device=WHERE).to(FP8) for _ in range(2))
    flash_attn_with_kvcache(torch.zeros_like(new[:, :1]), k, v, torch.zeros_like(new), new, cache_seqlens=0)
    torch.testing.assert_close(v.float(), new.clamp(-448, 448).to(FP8).float(), atol=0, rtol=0, equal_nan=True)

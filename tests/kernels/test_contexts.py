"""Calls in CUDA contexts other than the primary one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import python, randn

from flashtune import flash_attn_func

pytestmark = pytest.mark.gpu

# The input is written behind a long wait, so a kernel on any other stream reads NaN.
GREEN = """
import torch
from torch.cuda.green_contexts import GreenContext
from flashtune import flash_attn_func

source = torch.randn(4, 1024, 8, 64, device="cuda", dtype=torch.bfloat16)
attend = lambda x: (flash_attn_func(x, x, x, causal=True), flash_attn_func(x[:, :1], x, x))
expected = attend(source)

def is_right():
    x = torch.full_like(source, float("nan"))
    torch.cuda.synchronize()
    torch.cuda._sleep(50_000_000)
    x.copy_(source)
    return all(torch.allclose(ours, theirs, atol=0.02) for ours, theirs in zip(attend(x), expected))

try:
    contexts = [GreenContext.create(num_sms=sms, device_id=0) for sms in (16, 32)]
except RuntimeError as error:
    print("unsupported:", error)
    raise SystemExit
results = []
for green in contexts * 2:
    green.set_context()
    results += [is_right(), is_right()]
    green.pop_context()
    results.append(is_right())
    if hasattr(green, "Stream"):
        with torch.cuda.stream(green.Stream()):
            results.append(is_right())
    torch.cuda.synchronize()
print(*results, flush=True)
"""


def test_a_call_runs_in_a_green_context():
    """In a process of its own, so that no other test can find such a context current."""
    done = python("-c", GREEN)
    if done.stdout.startswith("unsupported"):
        pytest.skip(done.stdout)
    assert set(done.stdout.split()) == {"True"}, done.stdout + done.stderr


def test_a_thread_that_has_not_used_cuda():
    q = randn("cuda", 2, 256, 4, 64)
    expected = flash_attn_func(q, q, q)
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(flash_attn_func, q, q, q).result(), expected)

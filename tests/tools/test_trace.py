"""flashtune trace, on programs that know nothing of it."""

import json
import os
import runpy
import sys
from dataclasses import asdict
from importlib.util import find_spec

import pytest
import torch
from support import ROOT, problem, python

from flashtune.workloads.file import read_workloads
from flashtune.workloads.writer import workload_text

PROGRAM = """
import multiprocessing, os, subprocess, sys
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

def draw(heads, length, grad=False, device=DEVICE):
    return torch.randn(2, heads, length, 64, device=device, dtype=torch.bfloat16, requires_grad=grad)

def forked():
    sdpa(*[draw(5, 8, device="cpu")] * 3)

if sys.argv[1:] == ["child"]:
    import flashtune
    q = draw(3, 20).transpose(1, 2)
    flashtune.flash_attn_func(q, q, q, window_size=(4, 2))
    os.kill(os.getpid(), 9)
process = multiprocessing.get_context("fork").Process(target=forked)
process.start(), process.join()
subprocess.run([sys.executable, __file__, "child"])
q, k = draw(4, 32, True), draw(2, 32, True)
for _ in range(3):
    sdpa(q, k, k, is_causal=True, enable_gqa=True).sum().backward()
with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
    sdpa(k, k, k, torch.ones(2, 1, 1, 32, dtype=torch.bool, device=DEVICE)).sum().backward()
with torch.inference_mode():
    for length in range(33, 45):
        sdpa(draw(1, 1), *[draw(1, length)] * 2)
torch.compile(lambda x: sdpa(x, x, x), fullgraph=True, backend="aot_eager")(draw(7, 16))
print("arguments:", *sys.argv[1:], os.environ.get("SITE"))
sys.exit(3)
"""


def trace(*arguments, **options):
    return python("-m", "flashtune", "trace", *arguments, **options)


def test_every_call_is_recorded_and_can_be_tuned(tmp_path):
    (tmp_path / "my program.py").write_text(PROGRAM)
    done = trace("--json", "--", sys.executable, "my program.py", "$HOME;", "--debug", cwd=tmp_path)
    assert done.returncode == 3 and "arguments: $HOME; --debug" in done.stderr, done.stderr
    shapes = {shape["case"]: shape for shape in json.loads(done.stdout)["shapes"]}
    assert {case: shape["calls"] for case, shape in shapes.items()} == {
        "forward bf16 2x8x5x64": 1,
        "forward bf16 2x20x3x64 window=4,2": 1,
        "forward bf16 2x32x4/2x64 causal": 3,
        "backward bf16 2x32x4/2x64 causal": 3,
        "forward bf16 2x32x2x64 key-mask": 1,
        "backward bf16 2x32x2x64 key-mask": 1,
        "decode bf16 2x1:64x1x64": 12,
        "forward bf16 2x16x7x64": 1,
    }
    assert bool(shapes["backward bf16 2x32x4/2x64 causal"]["share_of_roofline"]) == torch.cuda.is_available()
    assert set(map(str, read_workloads(tmp_path / "flashtune-trace.yaml").problems)) == shapes.keys()


def test_a_log_keeps_every_line_as_it_grows(tmp_path):
    from flashtune.trace.log import Log

    log, records = Log(str(tmp_path)), [["call", n, "é" * (300_000 if n == 7 else n % 50)] for n in range(9000)]
    for record in records:
        log.append(json.dumps(record))
    (path,) = tmp_path.iterdir()
    assert list(map(json.loads, path.read_text().split("\n")[1:])) == records


FLEX_PROGRAM = """
import torch, flashtune
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
table, ids = torch.randn(9, device=DEVICE), torch.arange(512, device=DEVICE) // 128
mask = create_block_mask(lambda b, h, q, k: (ids[q] == ids[k]) & (q >= k), None, None, 512, 512, DEVICE)

def score_mod(score, b, h, q, k):
    return score * 0.5 + table[(q - k).clamp(-4, 4) + 4]

results = []
for function in (flashtune.flex_attention, flex_attention, torch.compile(flex_attention)):
    torch.manual_seed(0)
    q = torch.randn(1, 2, 512, 64, device=DEVICE, requires_grad=DEVICE == "cuda")
    for _ in range(3):
        out = function(q, q * 2, q / 2, score_mod, mask)
        if q.requires_grad:
            out.sum().backward()
    results.append(out)
torch.testing.assert_close(results[1:], results[:1] * 2, atol=1e-2, rtol=0)
flex_attention(q, q, q, lambda score, *_: torch.lgamma(score.abs() + 1))
"""


def test_flex_attention_is_recorded_with_its_functions_and_its_density(tmp_path):
    (tmp_path / "flex.py").write_text(FLEX_PROGRAM)
    done = trace("--json", "--", sys.executable, "flex.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    shapes, passes = json.loads(done.stdout)["shapes"], 1 + torch.cuda.is_available()
    assert [shape["calls"] for shape in shapes if "score=unknown" in shape["case"]] == [1]
    known = [shape for shape in shapes if "score=unknown" not in shape["case"]]
    calls = sorted((shape["via"], shape["calls"], shape["problem"]["density"]) for shape in known)
    assert calls == [("flashtune", 3, 0.25)] * passes + [("flex", 6, 0.25)] * passes
    problems = read_workloads(tmp_path / "flashtune-trace.yaml").problems
    assert [(problem.density, problem.block_size) for problem in problems] == [(0.25, (128, 128))] * passes
    assert set(map(str, problems)) == {shape["case"] for shape in known}


SERVER = """
import torch, flashtune
where = "cuda" if torch.cuda.is_available() else "cpu"
q, cache = (torch.randn(*rows, 2, 16, device=where, dtype=torch.bfloat16) for rows in ([43], [8, 16]))
cu, table = torch.tensor([0, 40, 41, 42, 43], device=where).int(), torch.arange(8, device=where).int().expand(4, 8)
for n in range(3):
    used = torch.tensor([50, 90, 100, 110], device=where).int() + n
    flashtune.flash_attn_varlen_func(q, cache, cache, cu, None, 40, 128, causal=True, block_table=table, seqused_k=used)
"""


def test_a_servers_typical_step_is_recorded(tmp_path):
    done = trace("--json", "--", sys.executable, "-c", SERVER, cwd=tmp_path)
    assert [shape["calls"] for shape in json.loads(done.stdout)["shapes"]] == [3], done.stderr
    forward, decode = read_workloads(tmp_path / "flashtune-trace.yaml").problems
    assert (forward.step, decode.step) == (((1, 40, 51), (3, 1, 101)), ((3, 1, 101),))
    assert forward.shared == ((3, 64),) and 0.6 < json.loads(done.stdout)["shapes"][0]["repeated_reads"] < 0.7


def test_output_status_and_the_users_own_sitecustomize_pass_through(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('site')")
    done = trace(
        sys.executable,
        "-c",
        "import os; print('mine', flush=True); os.abort()",
        PYTHONPATH=f"{ROOT}:{tmp_path}:{os.environ.get('PYTHONPATH', '')}",
        cwd=tmp_path,
    )
    assert "site\nmine\n" in done.stdout
    assert done.returncode == 134 and "no call" in done.stdout and not list(tmp_path.glob("*.yaml"))


def test_odd_calls_harm_neither_the_program_nor_the_report(tmp_path):
    program = [ROOT / "tests/support/odd_calls.py", tmp_path / "own.txt"]
    plain, traced = python(*program), trace("--json", "-o", tmp_path / "w.yaml", "--", sys.executable, *program)
    assert (plain.returncode, traced.returncode) == (0, 0), traced.stderr
    assert [line for line in traced.stderr.splitlines() if line.startswith("> ")] == plain.stdout.splitlines()
    assert (tmp_path / "own.txt").read_text() == ""
    calls = {shape["case"]: shape["calls"] for shape in json.loads(traced.stdout)["shapes"]}
    assert calls["forward fp64 1x5x2x8"] == calls["forward fp32 1x3x1x1024"] == calls["forward fp64 1x6x2x8"] == 1
    assert calls["forward fp32 3x7x2x8"] == 1 and calls["forward fp32 1x11x1x8"] == 2
    assert not [case for case in calls if "x13x" in case]
    tunable = {case for case in calls if "fp64" not in case and "x1024" not in case and "x14x" not in case}
    assert set(map(str, read_workloads(tmp_path / "w.yaml").problems)) == tunable


def test_written_out_attention_is_found_and_nothing_else_is(tmp_path, capsys):
    program = ROOT / "tests/support/written_out.py"
    done = trace("--json", "--", sys.executable, program, cwd=tmp_path)
    runpy.run_path(program, run_name="__main__")
    assert [line for line in done.stderr.splitlines() if line.startswith("> ")] == capsys.readouterr().out.splitlines()
    shapes = json.loads(done.stdout)["shapes"]
    found = {shape["case"]: shape["written"] for shape in shapes if shape["written"]}
    expected = {
        "bf16 2x5x3x8 dropout dense-mask": "(q, k, v, is_causal=True, dropout_p=0.25)",
        "bf16 2x10x1x8 dense-mask": "(q, k, v, attn_mask=mask)",
        "fp32 3x11x2x8 dropout": "need_weights=False",
    }
    expected = {f"{pass_} {case}": text for case, text in expected.items() for pass_ in ("forward", "backward")}
    expected |= {
        f"forward fp32 {case}": "(q, k, v) " for case in "2x3:6x4x8/16 2x8x2x8 2x9x1x8 2x13x2x8 1x20x1x8".split()
    }
    expected["forward fp32 2x7x6/2x8"] = "(q, k, v, enable_gqa=True)"
    expected["forward fp32 3x12x2x8 key-mask"] = "set_fastpath_enabled(False)"
    expected["forward fp32 2x16x2x8"] = "score_mod"
    assert found.keys() == expected.keys() and {shape["calls"] for shape in shapes} == {3}
    assert all(text in found[case]["replacement"] for case, text in expected.items())
    assert sum("score_mod" in written["replacement"] for written in found.values()) == 1
    einsum = found["forward fp32 2x3:6x4x8/16"]
    assert einsum["scores_bytes"] == 2 * 4 * 3 * 6 * 4
    assert "bkhd->bqhd" in program.read_text().splitlines()[int(einsum["lines"][0].rpartition(":")[2]) - 1]
    assert {str(one) for one in read_workloads(tmp_path / "flashtune-trace.yaml").problems} == {
        shape["case"] for shape in shapes if shape["via"] == "sdpa math"
    }


LONG_PROGRAM = """
import sys, torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
net = sys.modules["flashtune.trace.sdpa"]._net

def is_hooked(name):
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "BackendSelect")

def draw(length):
    return torch.randn(1, 2, length, 16, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)

def attend(x):
    return sdpa(x, x, x)

checkpoint(attend, draw(3), use_reentrant=False).sum().backward()
early = attend(draw(4))
for _ in range(70):
    attend(x := draw(5)).sum().backward()
    ((x @ x.mT).sum(1) @ x[0, 0]).softmax(-1).sum().backward()
    x[0] @ x[0].mT, torch.addmm(x[0, 0, 0, :5], x[0, 0], x[0, 0].T).sum().backward()
early.sum().backward()
assert not any(map(is_hooked, ["_scaled_dot_product_flash_attention", "bmm", "baddbmm", "mm"]))

late = attend(draw(6))
torch.compile(attend, backend="aot_eager")(draw(7)).sum().backward()
late.sum().backward()
net.take_down()
scripted = torch.jit.script(attend)
scripted(draw(8)).sum().backward()
net.take_down()
layer = torch.nn.TransformerEncoderLayer(64, 2, 8, batch_first=True, device=DEVICE, dtype=torch.bfloat16).eval()
with torch.no_grad():
    layer(draw(18).view(1, 9, 64))
assert is_hooked("_scaled_dot_product_flash_attention")  # So the layer took its fast path.
for _ in range(40):
    x = draw(10)
    ((x @ x.mT).softmax(-1) @ x).sum().backward()
"""


def test_counts_stay_exact_once_the_dispatchers_hooks_have_come_down(tmp_path):
    (tmp_path / "long.py").write_text(LONG_PROGRAM)
    done = trace("--json", "--", sys.executable, "long.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    calls = {shape["case"]: shape["calls"] for shape in json.loads(done.stdout)["shapes"]}
    # Only on a GPU does the fast path call SDPA.
    assert calls.pop("forward bf16 1x9x2x32", 0) == torch.cuda.is_available()
    # Written-out attention that begins late is missed once.
    counts = {3: (2, 1), 4: (1, 1), 5: (70, 70), 6: (1, 1), 7: (1, 1), 8: (1, 1), 10: (39, 39)}
    passes = (
        (pass_, n, both[place]) for n, both in counts.items() for place, pass_ in enumerate(("forward", "backward"))
    )
    assert calls == {f"{pass_} bf16 1x{length}x2x16": count for pass_, length, count in passes}


def test_advice_at_a_librarys_model_names_the_librarys_setting(tmp_path):
    if not find_spec("timm"):
        pytest.skip("timm is not installed")
    done = trace("--json", "--", sys.executable, ROOT / "benchmarks/planted.py", "swin", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert "TIMM_FUSED_ATTN=2" in report["advice"][0]["text"] and "planted.py:" in report["advice"][0]["call_sites"][0]
    lines = [line for shape in report["shapes"] for line in shape["written"]["lines"]]
    assert len(lines) == 4 and all(line.startswith("timm/models/swin_transformer.py:") for line in lines)


def test_a_cut_log_and_an_unwritable_workload_file_leave_the_report(tmp_path):
    shape = json.dumps(["shape", 0, asdict(problem()), {"via": "flashtune", "switched": False, "device": None}])
    script = f"""echo '{shape}\n["call", 0, "", 0, 0]\n["ca\n["call", 7]' > $FLASHTUNE_TRACE_DIR/1.jsonl; rmdir gone"""
    (tmp_path / "gone").mkdir()
    done = trace("--json", "-o", "gone/w.yaml", "--", "sh", "-c", script, cwd=tmp_path)
    report = json.loads(done.stdout)
    assert [shape["calls"] for shape in report["shapes"]] == [1] and report["workload_file"] is None
    assert done.returncode == 0 and "cannot write gone/w.yaml" in done.stderr


def test_a_missing_program_is_a_clear_error():
    done = trace("--", "absent.py")
    assert done.returncode == 1 and "python absent.py" in done.stderr


@pytest.mark.parametrize("name", ["plain", "a: [b] #'\"", "größe"])
def test_written_workloads_read_back_the_same(tmp_path, name):
    problems = read_workloads(ROOT / "tests/data/workloads-1.yaml").problems
    (tmp_path / "w.yaml").write_text(workload_text(name, problems), encoding="utf-8")
    assert read_workloads(tmp_path / "w.yaml").problems == dict.fromkeys(problems, name)


MODEL = """
import torch
layer = torch.nn.TransformerEncoderLayer(32, 2, 8, 0.0, batch_first=True)
optimizers = [torch.optim.SGD([weight], 0.1) for weight in layer.linear1.parameters()]
mask = torch.ones(8, 8).tril().log()
for _ in range(3):
    loss = layer(torch.randn(2, 8, 32), mask).sum()
    loss.backward()
    [optimizer.step() for optimizer in optimizers]
"""


def test_the_report_names_the_users_own_line_and_counts_the_steps(tmp_path):
    (tmp_path / "[red]<b>.py").write_text(MODEL)
    done = trace("--html", "page.html", "--", sys.executable, "[red]<b>.py", cwd=tmp_path)
    assert "1, 2: at [red]<b>.py:7\n" in done.stdout and "1. Pass is_causal=True" in done.stdout, done.stderr
    assert "<small>at [red]&lt;b&gt;.py:7</small>" in (tmp_path / "page.html").read_text()
    assert json.loads(trace("--json", "--", sys.executable, "[red]<b>.py", cwd=tmp_path).stdout)["steps"] == 3


# As flash-attn has them: a custom op for training, and a plain function for decoding.
FLASH_ATTN = """
import torch
from torch import Tensor

@torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
def _flash_attn_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, window_size_left: int) -> Tensor:
    return q.clone()

def flash_attn_func(q, k, v, causal=False, window_size=(-1, -1)):
    return torch.ops.flash_attn._flash_attn_forward(q, k, v, causal, window_size[0])

def flash_attn_with_kvcache(q, k_cache, v_cache, k=None, v=None, cache_seqlens=None, block_table=None):
    return q
"""
OTHERS = """
import torch
from flash_attn import flash_attn_func, flash_attn_with_kvcache
from torch.nn.attention.varlen import varlen_attn
where = "cuda" if torch.cuda.is_available() else "cpu"
if where == "cpu":
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("_flash_attention_forward", lambda q, *_, **__: [q.clone() for _ in range(5)], "CPU")
    kernels.impl("_flash_attention_backward", lambda _, *qkv, **__: [x.clone() for x in qkv[:3]], "CPU")
q, cache = (torch.randn(*shape, 16, device=where, dtype=torch.bfloat16) for shape in ([2, 9, 4], [6, 32, 2]))
flash_attn_func(q, q, q, True, (4, -1))
flash_attn_with_kvcache(q[:, :1], cache, cache, block_table=torch.zeros(2, 3, device=where).int())
rows, starts = q.flatten(0, 1).requires_grad_(), torch.tensor([0, 5, 7, 18], device=where).int()
varlen_attn(rows, rows, rows, starts, starts, 11, 11).sum().backward()
"""


def test_varlen_attn_and_flash_attn_are_seen(tmp_path):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("from .flash_attn_interface import *")
    (tmp_path / "flash_attn/flash_attn_interface.py").write_text(FLASH_ATTN)
    (tmp_path / "others.py").write_text(OTHERS)
    done = trace("--json", "--", sys.executable, "others.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert {shape["case"]: (shape["via"], *shape["call_sites"]) for shape in json.loads(done.stdout)["shapes"]} == {
        "forward bf16 2x9x4x16 causal window=4,-1": ("flash-attn-2", "others.py:11"),
        "decode bf16 2x1:96x4/2x16 page=32": ("flash-attn-2", "others.py:12"),
        "forward bf16 3x11x4x16 varlen": ("torch-varlen", "others.py:14"),
        "backward bf16 3x11x4x16 varlen": ("torch-varlen", "others.py:14"),
    }

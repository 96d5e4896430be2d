"""The benchmark finds other libraries as they are installed, calls them rightly, and outlives them."""

import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import stand_in_peers
import torch
from support import assert_accurate, inputs_for, problem, recorded

from flashtune.bench.peers import present_peers
from flashtune.bench.peers.contract import UnsupportedError
from flashtune.bench.rehearsal import jobs_of, rehearse
from flashtune.bench.run import check_peer, results_of
from flashtune.bench.suites import SUITES, Case
from flashtune.measure.inputs import give_bias, make_inputs

pytestmark = pytest.mark.usefixtures("cpu_path")

PACKAGES = ("flash_attn", "flash_attn_interface", "fa3_fwd_interface", "xformers", "sgl_kernel", "flash_mla")
OPTIONAL = {"flash-attn-2", "fa3", "fa4", "flash-mla"}
SMALL = {"queries": 20, "heads": 4, "kv_heads": 2, "dim": 16, "dtype": "float32"}
CASES = {
    "forward": {"pass_": "forward", "window": (5, -1), "causal": True},
    "backward": {"causal": True, "v_dim": 8},
    "deterministic": {"deterministic": True},
    "packed": {"varlen": True, "causal": True},
    "packed forward": {"pass_": "forward", "varlen": True},
    "softcap": {"pass_": "forward", "softcap": 2.0},
    "paged": {"pass_": "decode", "queries": 1, "keys": 40, "page_size": 16, "lengths": [40, 7]},
    "step": {"pass_": "forward", "causal": True, "varlen": True, "page_size": 4, "step": ((1, 20, 20), (1, 1, 9))},
}


def small(case):
    return inputs_for("cpu", **SMALL | CASES[case])


def expected(inputs):
    return results_of(inputs.run, inputs)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts stand-ins on the import path, and gives the peers that are then present."""
    if OPTIONAL & present_peers().keys():
        pytest.skip("a real package would get in the stand-ins' way")

    def install(*packages):
        for name, text in (pair for package in packages for pair in stand_in_peers.FILES[package].items()):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        return present_peers()

    monkeypatch.setattr(stand_in_peers, "calls", [])
    monkeypatch.setattr(torch.ops, "flash_attn_3", type("Operators", (), {}))
    yield install
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("package", "found"),
    [
        ("fa2", {"flash-attn-2"}),
        ("fa3", {"fa3"}),
        ("fa4", {"fa4"}),
        ("xformers", {"fa3"}),
        ("sglang", {"fa3", "flash-mla"}),
        ("flash_mla", {"flash-mla"}),
    ],
)
def test_a_package_brings_its_own_peers_and_no_others(install, package, found):
    assert install(package).keys() & OPTIONAL == found


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("package", "peer", "lacks"),
    [
        ("fa2", "flash-attn-2", ()),
        ("fa3", "fa3", ()),
        ("fa4", "fa4", ("paged", "step")),
        ("xformers", "fa3", ("softcap",)),
        ("sglang", "fa3", ("backward", "deterministic", "packed")),
    ],
)
def test_a_package_computes_the_case_or_says_what_it_lacks(install, package, peer, lacks, case):
    peer, inputs = install(package)[peer], small(case)
    if case in lacks:
        with pytest.raises(UnsupportedError, match=r"no (paged|softcap|backward)"):
            peer(inputs)
    else:
        torch.testing.assert_close(results_of(peer(inputs), inputs), expected(inputs))
        assert stand_in_peers.calls[-1] == (package, case == "deterministic")


def test_each_case_goes_to_the_first_build_that_can_run_it(install):
    peer = install("broken fa3", "xformers", "sglang")["fa3"]
    for case in ("backward", "softcap"):
        peer(small(case))()
    assert [package for package, _ in stand_in_peers.calls] == ["xformers", "sglang"]


def test_an_xformers_without_fa3_says_so(install):
    with pytest.raises(UnsupportedError, match="without FlashAttention-3"):
        install("xformers without fa3")["fa3"](small("forward"))


@pytest.mark.parametrize("package", ["flash_mla", "sglang"])
def test_flash_mla_takes_a_cache_that_holds_its_values(install, package):
    peer = install(package)["flash-mla"]
    inputs = inputs_for("cpu", "decode", queries=1, keys=100, heads=4, kv_heads=1, dim=80, v_dim=64, page_size=64)
    with pytest.raises(UnsupportedError, match="only MLA decoding"):
        peer(inputs)
    inputs.tensors["v"] = inputs.tensors["k"][..., :64]
    torch.testing.assert_close(peer(inputs)(), inputs.run())


@pytest.mark.parametrize(
    ("suite", "package", "peer"),
    [
        ("mla", "flash_mla", "flash-mla"),
        ("mla", "fa3", "fa3"),
        ("mla", "xformers", "fa3"),
        ("fp8", "fa3", "fa3"),
        ("fp8", "sglang", "fa3"),
    ],
)
def test_the_peers_take_mla_and_fp8(install, suite, package, peer):
    wanted = SUITES[suite][0].problem
    inputs = make_inputs(replace(wanted, batch=2, queries=min(wanted.queries, 40), keys=100), "cpu")
    assert check_peer(install(package)[peer](inputs), inputs, expected(inputs)) is None


def test_a_peer_that_ends_its_process_loses_only_that_case(install, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    fine, fatal = (SMALL | {"dim": dim} for dim in (16, 72))
    cases = [Case(problem(**fine)), Case(problem(**fatal))]
    peers = install("fa3")
    failures = rehearse(jobs_of(peers, cases), peers, torch.device("cpu"))
    assert failures == {cases[1]: {"fa3": "crashed: exit status 1 (CUDA error: no kernel image is available)"}}


def test_a_long_run_also_compiles_flashtune_and_flex_side_by_side(monkeypatch):
    def rehearsed(cases, workers):
        monkeypatch.setenv("FLASHTUNE_COMPILE_WORKERS", workers)
        return [name for case, name in jobs_of(dict.fromkeys(["cudnn", "flex", "fa3"]), cases) if case == cases[0]]

    assert rehearsed(SUITES["gaps"], "4") == ["fa3", "tuned", "untuned", "flex"]
    assert rehearsed(SUITES["gaps"], "0") == rehearsed(SUITES["fp32"], "4") == ["fa3"]


def assert_takes_sinks(peer):
    inputs = inputs_for("cpu", "forward", **SMALL, causal=True, sinks=True)
    inputs.tensors["sinks"] += 2
    torch.testing.assert_close(peer(inputs)(), inputs.run(), atol=0.01, rtol=0)


def test_fa4_is_given_the_sinks(install):
    assert_takes_sinks(install("fa4")["fa4"])


def test_flex_is_given_the_sinks(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(_compiled_eagerly, torch.compile))
    assert_takes_sinks(present_peers()["flex"])


def test_a_peer_with_wrong_or_wavering_gradients_is_not_timed():
    inputs = small("deterministic")

    def scaling_gradients(factor):
        out = inputs.run()
        out.register_hook(lambda d_out: d_out * factor())
        return out

    wrong = check_peer(lambda: scaling_gradients(lambda: 2), inputs, expected(inputs))
    assert wrong.status == "wrong" and "off by 100%" in wrong.reason
    factors = iter([1, 1.0001])
    wavering = check_peer(lambda: scaling_gradients(lambda: next(factors)), inputs, expected(inputs))
    assert (wavering.status, wavering.reason) == ("unsupported", "its results differ from run to run")


def test_every_suite_holds_problems_that_can_exist():
    assert not any(case.problem.refusal() for cases in SUITES.values() for case in cases)
    assert all(case.problem.deterministic for case in SUITES["deterministic"])
    assert "backward bf16 2x4096x32x192/128 causal" in map(str, SUITES["dims"])


def _compiled_eagerly(compiler, function, **options):
    torch.compiler.reset()
    return compiler(function, **options | {"backend": "eager", "fullgraph": True})


@pytest.mark.parametrize("case", SUITES["custom"] + SUITES["bias"][-3:], ids=str)
def test_pytorch_is_given_the_same_functions_and_masks(case, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(_compiled_eagerly, torch.compile))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**40, 2**40))
    monkeypatch.setattr("flashtune.measure.functions._DENSITY_ERROR", 9)  # uncompiled, Flex follows no made-up blocks
    sizes = {"batch": 2, "heads": 2, "kv_heads": 2, "queries": 1300, "keys": 1300, "head_dim": 16, "v_dim": 16}
    inputs = make_inputs(replace(case.problem, pass_="forward", dtype="float32", **sizes), "cpu")
    if case.bias:
        give_bias(inputs, case.bias.replace("learned", "fixed"))
    with recorded() as ran:
        results = assert_accurate(inputs)
    assert ran[0].call.problem == inputs.problem
    for name in ("flex", "standard"):
        assert check_peer(present_peers()[name](inputs), inputs, results) is None


@pytest.mark.parametrize("peer", ["ffpa", "cudnn-open"])
def test_the_wide_peers_compute_the_case(peer, monkeypatch, cpu_path):
    def attend(*operands, is_causal, enable_gqa=True, backend=None):
        out = torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=is_causal, enable_gqa=enable_gqa)
        return out if backend else {"o_tensor": out}

    module = SimpleNamespace(ffpa_attn_func=attend, sdpa_fwd_wrapper_dsl_sm90=attend)
    for name in ("ffpa_attn", "cudnn.sdpa.fwd.api_dsl"):
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr("flashtune.bench.peers.wide.find_spec", bool)
    monkeypatch.setenv("FFPA_FORCE_NO_SDPA_FALLBACK", "")
    inputs = inputs_for("cpu", "forward", queries=9, heads=4, kv_heads=2, dim=512, causal=True, dtype="float32")
    torch.testing.assert_close(present_peers()[peer](inputs)(), inputs.run())
    with pytest.raises(UnsupportedError, match="past 256"):
        present_peers()[peer](inputs_for("cpu", "forward"))

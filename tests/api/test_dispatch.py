"""Choosing a kernel for cards that are not present. In a fresh process, since this one may run the interpreter."""

import json
from types import SimpleNamespace

import pytest
from support import python

from flashtune.compiler import compile as compiler
from flashtune.core.errors import HostError
from flashtune.core.plan import Launch
from flashtune.runtime.routes import Recent

PRELUDE = """
import os, warnings
from dataclasses import replace
from support import entry, problem
from flashtune.hardware.cards import CARDS
from flashtune.runtime import dispatch
from flashtune.store import files
from flashtune.tune.space import all_candidates

def choose(card, **shape):
    return dispatch.select(all_candidates(problem("forward", **shape), card)[0].call, card)
"""


def run(script):
    done = python("-c", PRELUDE + script)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_kernel_that_does_not_compile_warns_once_and_gives_way():
    script = """
def compile_plan(plan, device):
    if plan.launches[0].function.is_gluon():
        raise RuntimeError("no such instruction")
dispatch.compile_plan = compile_plan
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    chosen = [choose(CARDS["h100"].device, queries=4096, dim=dim) for dim in (64, 128)]
print(sum("portable" in str(warning.message) for warning in caught), *(one.choice.kernel for one in chosen))
print(chosen[0].passed_over["hopper.forward"])
"""
    summary, reason = run(script)
    assert summary == "1 portable.forward portable.forward" and "no such instruction" in reason


def test_an_h200s_entries_on_a_small_card_give_a_config_that_fits():
    script = """
card, shape = CARDS["rtx4090"].device, {"queries": 4096, "dim": 128, "causal": True}
os.environ["FLASHTUNE_KERNELS"] = "portable"
large = entry(problem("forward", **shape), {"block_q": 128, "block_k": 128, "warps": 8, "stages": 3})
files.update(card, [*files.read(files.BUNDLED / "nvidia-h200.json").entries, large])
chosen = choose(card, **shape)
print(chosen.choice.kernel, chosen.choice != large.choice, chosen.binaries[0].shared_bytes <= 101376)
"""
    assert run(script) == ["portable.forward True True"]


def test_a_win_over_one_default_config_does_not_count_against_another():
    script = """
card, shape = CARDS["h100"].device, {"queries": 1, "keys": 2048, "heads": 32, "kv_heads": 8, "dim": 128}
config = {"block_k": 128, "programs_per_sm": 1, "stages": 3, "warps": 4}
files.update(card, [entry(problem("decode", 20, **shape), config)])
for batch in (20, 18, 30):
    print(dispatch.first_candidate(all_candidates(problem("decode", batch, **shape), card)[0].call, card)[0].family)
"""
    assert run(script) == ["portable", "portable", "hopper"]


def test_an_entry_applies_where_the_cards_own_kernel_takes_no_such_heads():
    script = """
from flashtune.store import lookup
for card in (CARDS["a100"].device, CARDS["rtx4090"].device):
    for wide in (problem(pass_, dim=512, v_dim=v_dim) for pass_ in ("forward", "backward") for v_dim in (512, 64)):
        last = all_candidates(wide, card)[-1]
        files.update(card, [replace(entry(wide), choice=last.choice)])
        lookup.forget()
        print(dispatch.first_candidate(last.call, card) == (last.kernel, last.config))
"""
    assert run(script) == ["True"] * 8


def test_a_fault_of_the_machine_marks_no_kernel_as_broken(tmp_path):
    script = f"""
import os, tempfile
from flashtune.core.errors import FlashtuneError
card = CARDS["h100"].device
call = all_candidates(problem("decode", queries=1, keys=64), card)[0].call
os.environ["TRITON_CACHE_DIR"] = tempfile.tempdir = {str(tmp_path / "a file" / "cache")!r}
open({str(tmp_path / "a file")!r}, "w").close()
try:
    dispatch.select(call, card)
except FlashtuneError as error:
    print(error)
tempfile.tempdir = None
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(dispatch.select(call, card).choice.kernel)
print(sum("TRITON_CACHE_DIR" in str(warning.message) for warning in caught), os.environ["TRITON_CACHE_DIR"])
"""
    error, kernel, after = run(script)
    assert "TRITON_CACHE_DIR and TMPDIR" in error and "Not a directory" in error
    assert (kernel, after) == ("hopper.decode", f"1 {tmp_path}/a file/cache")


@pytest.mark.parametrize(
    ("error", "is_the_hosts"),
    [
        (OSError(28, "No space left on device"), True),
        (MemoryError(), True),
        (json.JSONDecodeError("Expecting value", "", 0), True),
        (RuntimeError("Could not create or locate cache dir"), True),
        (RuntimeError("`ptxas` failed with error code -9"), True),
        (RuntimeError("`ptxas` failed with error code -11"), False),
        (AttributeError("no such instruction"), False),
    ],
    ids=repr,
)
def test_whose_fault_a_failure_is(monkeypatch, error, is_the_hosts):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(compiler, "compile_into_cache", fail)
    with pytest.raises(HostError if is_the_hosts else type(error)):
        compiler.compile_launch(Launch(SimpleNamespace(fn=fail), 1, ()), 90)


def test_routes_pile_up_only_if_they_recur():
    growing, cycling = Recent(), Recent()
    for length in range(5000):
        growing.keep(("keys", length), None)
        if ("keys", length % 1000) not in cycling:
            cycling.keep(("keys", length % 1000), None)
    assert list(growing) == [("keys", length) for length in range(5000 - 512, 5000)]
    assert len(cycling) == 1000


def test_the_variable_rules_out_the_families_above_the_named_one():
    script = """
import os
card = CARDS["h100"].device
for family in ("portable", "hopper"):
    os.environ["FLASHTUNE_KERNELS"] = family
    chosen = choose(card, queries=4096, dim=128, causal=True)
    tried = {candidate.kernel.family for candidate in all_candidates(problem(), card)}
    print(chosen.choice.kernel, *sorted(tried), *chosen.passed_over.values())
"""
    assert run(script) == ["portable.forward portable FLASHTUNE_KERNELS rules it out", "hopper.forward hopper portable"]

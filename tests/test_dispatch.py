"""Choosing a kernel for cards that are not present. In a fresh process, since this one may run the interpreter."""

from support import python

PRELUDE = """
import warnings
from dataclasses import replace
from support import entry, problem
from flashtune.hardware.cards import CARDS
from flashtune.runtime import dispatch
from flashtune.runtime.policy import Policy
from flashtune.store import files
from flashtune.tune.space import all_candidates

def choose(card, **shape):
    return dispatch.select(all_candidates(problem("forward", **shape), card)[0].call, card, Policy())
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
    chosen = [choose(CARDS["h100"].device, dim=dim) for dim in (64, 128)]
print(sum("portable" in str(warning.message) for warning in caught), *(one.choice.kernel for one in chosen))
print(chosen[0].passed_over["hopper.forward"])
"""
    summary, reason = run(script)
    assert summary == "1 portable.forward portable.forward" and "no such instruction" in reason


def test_an_h100s_entries_on_a_small_card_give_a_config_that_fits():
    script = """
card, shape = CARDS["rtx4090"].device, {"queries": 4096, "dim": 128, "causal": True}
large = entry(problem("forward", **shape), {"block_q": 128, "block_k": 128, "warps": 8, "stages": 3})
files.update(card, [*files.read(files.BUNDLED / "nvidia-h100-80gb-hbm3.json").entries, large])
chosen = choose(card, **shape)
print(chosen.choice.kernel, chosen.choice != large.choice, chosen.binaries[0].shared_bytes <= 101376)
"""
    assert run(script) == ["portable.forward True True"]

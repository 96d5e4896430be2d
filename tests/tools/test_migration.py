"""Profiles that releases have stored: data/format-N is from flashtune 0.N.0. Never change those files.

All but bundled-h100.json have made-up times. Between them they hold each field, and the configs that were offered.
"""

import json
import shutil
from dataclasses import fields, replace
from pathlib import Path

import pytest
from support import ROOT, entry, problem, python

from flashtune.core.kernel import Choice
from flashtune.core.problem import Problem
from flashtune.kernels.registry import kernels_for
from flashtune.store import codec, files, migration

DATA = ROOT / "tests/data"
STORED = DATA / "format-1"
SAMPLES = sorted(path.relative_to(DATA).as_posix() for path in DATA.glob("format-*/*.json"))


def install(name):
    """As the user's own profile. Gives the card."""
    device = files.read(STORED / name).device
    files.user_directory().mkdir()
    shutil.copyfile(STORED / name, files.profile_path(device))
    return device


@pytest.mark.parametrize("name", SAMPLES)
def test_it_opens_whole(name):
    before, after = json.loads((DATA / name).read_text()), json.loads(codec.dumps(files.read(DATA / name)))
    for stored in before["entries"] if before["format"] == 1 else ():
        stored["config"] = migration.migrate_config(stored["kernel"], stored["config"])
    assert after == before | {"format": 3}


@pytest.mark.parametrize("name", [name for name in SAMPLES if "every-field" not in name])
def test_every_config_is_still_offered(name):
    """If this fails, a knob was renamed or dropped with no line in RENAMED_KNOBS.

    One config was withdrawn: in a packed step, two decoding programs on an SM would leave a prefill no room.
    """
    profile = files.read(DATA / name)
    for stored in profile.entries:
        kernels = kernels_for(profile.device, stored.problem.operation)
        offered = [Choice.of(k, c) for k in kernels for c in k.configs(stored.problem, profile.device)]
        fills_each_sm = stored.choice.kernel == "hopper.decode" and ("programs_per_sm", 2) in stored.choice.settings
        assert (stored.choice in offered) != (fills_each_sm and stored.problem.varlen)


def test_a_new_field_of_a_problem_comes_with_a_new_format():
    """A release takes a file of its own format with an unknown field for damaged, and its `tune` sets that aside."""
    entries = json.loads((DATA / f"format-{codec.FORMAT}/h100.json").read_text())["entries"]
    stored = {name for one in entries for name in one["problem"]}
    assert stored == {field.name.rstrip("_") for field in fields(Problem)}


SELECT = """
from flashtune.runtime import dispatch
from flashtune.store import files
from flashtune.tune.space import all_candidates

dispatch.compile_plan = lambda plan, device: []
((path, profile),) = files.readable_profiles(files.user_directory())
for stored in {stored.choice.kernel: stored for stored in profile.entries}.values():
    chosen = dispatch.select(all_candidates(stored.problem, profile.device)[0].call, profile.device)
    print((chosen.choice, *chosen.match) == (stored.choice, stored, path, profile.device.name, True))
"""


def test_a_call_takes_the_users_entry_although_the_kernels_have_changed():
    """For each kernel, its last config. In a fresh process, since the interpreter rules out the Hopper kernels."""
    path = files.profile_path(install("every-config.json"))
    done = python("-c", SELECT)
    assert done.stdout.split() == ["True"] * 6, done.stderr
    assert path.read_bytes() == (STORED / "every-config.json").read_bytes()


UNOPPOSED = """
from flashtune.runtime import dispatch
from flashtune.store import files
from flashtune.tune.space import all_candidates

dispatch.compile_plan = lambda plan, device: []
((path, profile),) = files.readable_profiles(files.user_directory())
for stored in profile.entries:
    if stored.choice.kernel == "portable.backward":
        chosen = dispatch.select(all_candidates(stored.problem, profile.device)[0].call, profile.device)
        print(*stored.problem.features, chosen.choice.kernel, bool(chosen.match and chosen.match.path == path))
"""


def test_an_entry_from_before_the_fast_kernel_does_not_keep_a_call_off_it():
    install("bundled-h100.json")
    done = python("-c", UNOPPOSED)
    expected = ["causal deterministic hopper.backward False", "dense-mask hopper.backward False"]
    assert done.stdout.splitlines() == expected, done.stderr


def test_knobs_are_renamed_once_and_only_their_kernels(monkeypatch):
    monkeypatch.setitem(migration.RENAMED_KNOBS, "portable.backward", {"warps": "word", "word": "warps", "flag": None})
    device = install("every-field.json")
    before = files.read(files.profile_path(device)).entries
    assert [dict(stored.choice.settings) for stored in before[:2]] == [
        {"one_sweep": False, "warps": "a", "word": 4},
        {"flag": True, "warps": 4, "word": "a"},
    ]
    added = replace(entry(problem()), choice=before[0].choice)
    files.update(device, [added])
    assert json.loads(files.profile_path(device).read_text())["format"] == 3
    assert files.read(files.profile_path(device)).entries == (*before, added)


@pytest.mark.parametrize("data_home", ["", "/data", "relative"])
def test_profiles_are_looked_for_where_they_were_stored(monkeypatch, data_home):
    monkeypatch.delenv("FLASHTUNE_PROFILE_DIR")
    monkeypatch.setenv("HOME", "/home/user")
    monkeypatch.setenv("XDG_DATA_HOME", data_home)
    assert files.user_directory() == Path(data_home or "/home/user/.local/share", "flashtune/profiles")


@pytest.mark.parametrize(
    ("wanted", "family", "is_outdated"),
    [
        (problem("forward", dim=512), "hopper", True),
        (problem("backward", dim=512), "portable", True),
        (problem("decode", dim=192, v_dim=128), "hopper", True),
        (problem("forward", dim=512), "portable", False),
        (problem("backward", dim=512, dtype="float32"), "portable", False),
        (problem("backward", dim=32), "hopper", False),
    ],
    ids=str,
)
def test_a_portable_entry_of_format_2_yields_where_its_dims_have_become_fast(wanted, family, is_outdated):
    assert migration.predates(replace(entry(wanted), source_hash="31553a08c16e"), family) == is_outdated
    assert not migration.predates(entry(wanted), family)

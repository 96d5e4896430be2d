"""Profiles of format 1. Those in data/format-1 were stored by flashtune 0.1.0: never change them.

every-config.json has an entry for each config that its kernels offered, with made-up times.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support import ROOT, entry, problem, python

from flashtune.core.kernel import Choice
from flashtune.kernels.registry import kernels_for
from flashtune.store import codec, files, migration

STORED = ROOT / "tests/data/format-1"


def install(name):
    """As the user's own profile. Gives the card."""
    device = files.read(STORED / name).device
    files.user_directory().mkdir()
    shutil.copyfile(STORED / name, files.profile_path(device))
    return device


@pytest.mark.parametrize("name", ["every-field.json", "every-config.json", "bundled-h100.json"])
def test_it_opens_whole(name):
    before, after = json.loads((STORED / name).read_text()), json.loads(codec.dumps(files.read(STORED / name)))
    for stored in before["entries"]:
        stored["config"] = migration.migrate_config(stored["kernel"], stored["config"])
    assert after == before | {"format": 2}


@pytest.mark.parametrize("name", ["every-config.json", "bundled-h100.json"])
def test_every_config_is_still_offered(name):
    """If this fails, a knob was renamed or dropped with no line in RENAMED_KNOBS."""
    profile = files.read(STORED / name)
    for stored in profile.entries:
        kernels = kernels_for(profile.device, stored.problem.pass_)
        assert stored.choice in [Choice.of(k, c) for k in kernels for c in k.configs(stored.problem, profile.device)]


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
    assert json.loads(files.profile_path(device).read_text())["format"] == 2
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

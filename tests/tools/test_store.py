"""Profiles: their format, their files and how a call finds them."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import entry, environment, problem, python

import flashtune
from flashtune.core.errors import FlashtuneError, FlashtuneWarning
from flashtune.core.profile import Profile
from flashtune.hardware.cards import CARDS
from flashtune.runtime.dispatch import device_of
from flashtune.store import codec, files, lookup, names

CARD = replace(CARDS["a100"].device, name="Test Card", shared_per_block=160000)


def test_bundled_profiles_are_measured_and_hold_configs_that_exist():
    """A stale entry's config may have been withdrawn, but a renamed knob needs a migration."""
    from flashtune.core.kernel import Choice
    from flashtune.kernels.registry import kernels_for, source_hash

    profiles = list(map(files.read, files.profile_files(files.BUNDLED)))
    assert profiles
    for profile in profiles:
        for stored in profile.entries:
            (kernel,) = (k for k in kernels_for(profile.device, stored.problem.pass_) if k.name == stored.choice.kernel)
            offered = [Choice.of(kernel, config) for config in kernel.configs(stored.problem, profile.device)]
            assert stored.measured and dict(stored.choice.settings).keys() == dict(offered[0].settings).keys()
            assert stored.choice in offered or stored.source_hash != source_hash(kernel.name)


def test_an_h100_borrows_the_h200s_bundle_and_cannot_remove_a_borrowed_profile():
    h100, h200 = CARDS["h100"].device, CARDS["h200"].device
    match = next(lookup.matches(problem("forward", batch=4, queries=4096, heads=32), h100))
    assert (match.card, match.exact) == (h200.name, True) and match.path == names.find("h100", or_borrowed=True)
    files.update(h200, [entry(problem())])
    with pytest.raises(FlashtuneError, match="no profile 'h100'"):
        names.find("h100")


@pytest.mark.parametrize("name", ["A/B", "Grafikkarte Ü 显卡", "../..", "", "x" * 500, "[red]a"])
def test_any_card_name_makes_a_file_name(name, profile_dir):
    files.update(replace(CARD, name=name), [entry(problem())])
    ((path, profile),) = files.readable_profiles(profile_dir)
    assert profile.device.name == name and path.name.isascii() and len(path.name) < 100


def test_a_measured_entry_beats_a_later_estimate():
    measured, estimated = entry(problem()), entry(problem(), measured=False, tuned_at="2999")
    assert Profile(CARD, (measured,)).merged([estimated]).entries == (measured,)
    assert Profile(CARD, (estimated,)).merged([measured]).entries == (measured,)


def test_lookup_takes_the_exact_problem_then_the_nearest_and_estimates_last():
    short, long, wanted = (problem(queries=n) for n in (512, 8192, 4096))
    files.update(
        CARD, [entry(short), entry(long), entry(wanted, measured=False), entry(problem(queries=4096, dim=128))]
    )
    assert [match.entry.problem for match in lookup.matches(wanted, CARD)] == [long, short, wanted]
    assert next(lookup.matches(short, CARD)).exact


def test_the_users_entry_beats_the_bundled_one():
    _, bundled = next(files.readable_profiles(files.BUNDLED))
    stored = bundled.preferred(lookup.installed_triton())[0]
    assert next(lookup.matches(stored.problem, bundled.device)).path.parent == files.BUNDLED
    files.update(bundled.device, [stored])
    lookup.forget()
    assert next(lookup.matches(stored.problem, bundled.device)).path == files.profile_path(bundled.device)


def test_a_like_cards_measurement_beats_an_estimate():
    card, wanted = CARDS["a100"].device, problem("forward", batch=4, queries=4096, heads=32)
    files.update(card, [entry(wanted, measured=False)])
    assert not next(lookup.matches(wanted, card)).entry.measured
    files.update(replace(card, name="NVIDIA A30", sms=56), [entry(wanted)])
    lookup.forget()
    assert next(lookup.matches(wanted, card)).entry.measured


def test_a_call_uses_a_stored_config_only_if_its_kernel_offers_it():
    q = torch.zeros(2, 130, 2, 64, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
    device, config = device_of(q.device), {"block_q": 64, "block_k": 64, "warps": 4, "stages": 2}
    stored = [entry(problem("forward"), config=config), entry(problem("backward"), config={"block_outer": 3})]
    files.update(device, stored)
    forward, backward = flashtune.explain(q, q, q).passes.values()
    assert (forward.config, forward.source, forward.stale) == (config, "exact", True)
    assert forward.profile == str(files.profile_path(device)) != backward.profile


GOOD = codec.dumps(Profile(CARD, (entry(problem()),)))
DAMAGED = {
    "empty": "",
    "cut short": GOOD[:200],
    "a list": "[]",
    "wrong type": GOOD.replace('"batch": 2', '"batch": "2"'),
    "impossible": GOOD.replace('"kv_heads": 2', '"kv_heads": 0'),
    "deep": "[" * 100_000,
}


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"batch": 2', '"batch": true', "entries[0].problem.batch: Input should be a valid integer"),
        ('"batch": 2', '"batches": 2', "entries[0].problem.batch"),
        ('"batch": 2', '"batch": 2, "rope": true', "entries[0].problem.rope"),
        ('"batch": 2', '"batch": 2, "window": [1]', "entries[0].problem.window"),
        ('"kv_heads": 2', '"kv_heads": 3', "heads (2) must be a multiple of kv_heads (3)"),
        ('"time_us": 1.0', '"time_us": NaN', "entries[0].time_us: Input should be a finite number"),
        ('"time_us": 1.0', '"time_us": 1' + "0" * 400, "entries[0].time_us"),
        ('"config": {}', '"config": {"warps": [4]}', "entries[0].config.warps"),
        ('"measured"', '"guessed"', "'measured' or 'estimated'"),
        ('"sms": 108', '"sms": null', "device.sms"),
        ('"format": 3', '"format": 0', "format: "),
        ('"format": 3,', '"format": 3', "line 3"),
    ],
    ids=lambda text: text[:30],
)
def test_an_error_names_the_file_and_the_cause(old, new, said):
    path = store(GOOD.replace(old, new))
    with pytest.raises(codec.DamagedError) as caught:
        files.read(path)
    assert str(path) in str(caught.value) and said in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_that_an_editor_saved_reads_the_same(encoding):
    assert codec.loads(GOOD.replace("\n", "\r\n").encode(encoding)) == codec.loads(GOOD)


def test_profiles_are_read_without_importing_all_of_pydantic():
    script = "from flashtune.store import files; import sys; found = list(files.readable_profiles(files.BUNDLED))"
    assert python("-c", f"{script}; print(bool(found), 'pydantic' in sys.modules)").stdout == "True False\n"


def store(text):
    path = files.profile_path(CARD)
    path.parent.mkdir()
    path.write_text(text)
    return path


@pytest.mark.parametrize("kind", DAMAGED)
def test_a_damaged_profile_warns_once_and_is_set_aside(kind):
    path, said = store(DAMAGED[kind]), []
    with pytest.warns(FlashtuneWarning, match=path.name) as caught:
        for _ in range(2):
            assert not list(lookup.matches(problem(), CARD))
            lookup.forget()
    assert len(caught) == 1
    assert len(files.update(CARD, [entry(problem())], said.append).entries) == 1
    assert path.with_suffix(".json.damaged-1").read_text() == DAMAGED[kind] and "damaged-1" in said[0]


def test_a_later_format_is_refused_and_kept():
    text = GOOD.replace('"format": 3', '"format": 4')
    path = store(text)
    with pytest.warns(FlashtuneWarning, match="upgrade flashtune"):
        assert not list(lookup.matches(problem(), CARD))
    with pytest.raises(FlashtuneError, match="format 4"):
        files.update(CARD, [entry(problem())])
    assert path.read_text() == text


def test_a_read_only_profile_is_used_and_kept():
    path = store(GOOD)
    path.chmod(0o444)
    assert list(lookup.matches(problem(), CARD))
    with pytest.raises(FlashtuneError, match="read-only"):
        files.update(CARD, [entry(problem(batch=9))])
    assert path.read_text() == GOOD


RACER = """
import sys
from dataclasses import replace
from flashtune.store import files
path, number = files.profile_files(files.user_directory())[0], int(sys.argv[1])
for step in range(10 if number < 8 else 300):
    profile = files.read(path)
    if number < 8:
        first = profile.entries[0]
        files.update(profile.device, [replace(first, problem=replace(first.problem, batch=100 + 10 * number + step))])
"""


def test_eight_writers_and_eight_readers_lose_nothing():
    path = store(GOOD)
    racers = [subprocess.Popen([sys.executable, "-c", RACER, str(n)], env=environment()) for n in range(16)]
    assert [racer.wait(120) for racer in racers] == [0] * 16
    assert len(files.read(path).entries) == 81


def test_a_near_entry_is_passed_over_where_the_defaults_differ():
    """With many tiles the query heads of a group stay together; with few, they must be split."""
    where = "cuda" if torch.cuda.is_available() else "cpu"
    q, k = (torch.zeros(1, 256, heads, 64, dtype=torch.bfloat16, device=where) for heads in (4, 1))
    device, default = device_of(q.device), flashtune.explain(q, k, k, deterministic=True).passes["backward"]
    crowded = problem(batch=3 * device.sms, queries=256, heads=4, kv_heads=1, deterministic=True)
    files.update(device, [entry(crowded, config=default.config | {"split_heads": False})])
    lookup.forget()
    assert flashtune.explain(q, k, k, deterministic=True).passes["backward"].config["split_heads"]


def test_writing_keeps_a_symlink_and_the_mode(tmp_path):
    link, target = store(GOOD), tmp_path / "shared.json"
    link.rename(target).chmod(0o640)
    link.symlink_to("../shared.json")
    files.update(CARD, [entry(problem(batch=9))])
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o640 and len(files.read(target).entries) == 2
    target.write_text("damaged")
    files.update(CARD, [entry(problem())], lambda text: None)
    assert link.is_symlink() and len(files.read(link).entries) == 1


KILLED_WRITER = """
import os
from dataclasses import replace
from flashtune.store import files
os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
profile = files.read(files.profile_files(files.user_directory())[0])
files.update(profile.device, [replace(profile.entries[0], time_us=9.0)])
"""


def test_what_a_killed_writer_left_is_removed_later(profile_dir):
    path = store(GOOD)
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER], env=environment()).returncode == -9
    assert len(list(profile_dir.glob(".*.tmp"))) == 1 and path.read_text() == GOOD
    live, old, foreign = (profile_dir / name for name in (".a.json.1.tmp", ".b.json.2.tmp", ".notes.tmp"))
    for leftover in (live, old, foreign):
        leftover.touch()
    for leftover in (old, foreign):
        os.utime(leftover, (0, 0))
    files.update(CARD, [])
    assert set(profile_dir.glob(".*.tmp")) == {live, foreign}

"""Which stored entry comes first: across Triton's releases, across like cards, and among thousands."""

import ast
import random
from dataclasses import replace

import pytest
import triton
from support import ROOT, entry, problem

from flashtune.cli.profiles import describe_profile
from flashtune.core.kernel import Choice
from flashtune.core.profile import Profile
from flashtune.hardware.cards import CARDS
from flashtune.kernels.registry import bare_code, is_stale, source_hash
from flashtune.runtime.describe import call_of
from flashtune.runtime.dispatch import first_candidate
from flashtune.store import codec, files, lookup, nearest

H100, H200 = CARDS["h100"].device, CARDS["h200"].device


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    """Stands in for the bundled profiles, with Triton 3.8 installed."""
    folder = tmp_path / "bundled"
    folder.mkdir()
    monkeypatch.setattr(lookup, "BUNDLED", folder)
    monkeypatch.setattr(triton, "__version__", "3.8.0")

    def write(card, entries):
        (folder / f"{files.file_stem(card.name)}.json").write_text(codec.dumps(Profile(card, tuple(entries))))

    return write


def on(version, wanted=None, **more):
    return replace(entry(wanted or problem(), **more), triton=version, source_hash=source_hash("portable.backward"))


def versions(card, wanted=None):
    return [match.entry.triton for match in lookup.matches(wanted or problem(), card)]


def test_an_entry_serves_its_own_score_mod_and_prefers_its_own_mask_mod(bundle):
    def custom(score_mod, mask_mod, **more):
        return problem(score_mod=score_mod, mask_mod=mask_mod, block_size=(128, 128), **more)

    stored = (
        custom("score * 0.5", "query > key", density=0.5),
        custom("score * 0.5", "key < 9"),
        custom("tanh(score)", "key < 9"),
    )
    files.update(H100, map(entry, stored))
    found = [match.entry.problem for match in lookup.matches(custom("score * 0.25", "key < 70"), H100)]
    assert found == [stored[1], stored[0]] and found[1].density == 0.5


def test_a_backward_pass_with_few_tiles_borrows_no_config_that_keeps_its_groups_whole(bundle, monkeypatch):
    monkeypatch.setattr("flashtune.kernels.common.gluon_base.INTERPRETED", False)

    def splits(**sizes):
        return first_candidate(call_of(replace(tuned, **sizes)), H200)[1].split_heads

    tuned = problem(batch=1, queries=4096, heads=32, kv_heads=8, causal=True)
    whole = Choice.from_dict("hopper.backward", {"block_q": 128, "stages": 2, "split_heads": False})
    bundle(H200, [replace(on("3.8.0", tuned), choice=whole)])
    assert not splits() and not splits(queries=5000, keys=5000)
    assert splits(heads=14, kv_heads=2) and splits(batch=4, queries=1024, keys=1024, heads=71, kv_heads=1)


def test_a_profile_keeps_an_entry_for_each_minor_release():
    entries = on("3.6.0"), on("3.8.0"), on("3.8.1+git0abc", tuned_at="2027"), on("3.10.0")
    assert [one.triton for one in Profile(H100).merged(entries).entries] == ["3.6.0", "3.8.1+git0abc", "3.10.0"]


@pytest.mark.parametrize("wanted", [problem(), problem(queries=200)], ids=["exact", "near"])
def test_the_installed_release_comes_first_and_then_the_closest(bundle, wanted):
    bundle(H100, map(on, ["3.6.0", "3.8.2", "3.9.0"]))
    files.update(H100, map(on, ["nightly", "3.11.0", "3.7.1", "3.8.1"]))
    assert versions(H100, wanted) == ["3.8.1", "3.8.2", "3.9.0", "3.7.1", "3.6.0", "3.11.0", "nightly"]


def test_a_measurement_and_a_nearer_problem_count_for_more_than_the_release(bundle):
    files.update(H100, [on("3.8.0", measured=False), on("3.8.1", problem(queries=512)), on("3.6.0")])
    assert versions(H100) == ["3.6.0", "3.8.1", "3.8.0"]


def test_a_like_card_on_the_installed_release_beats_the_own_bundle_on_another(bundle):
    bundle(H100, [on("3.6.1"), on("3.8.0")])
    bundle(H200, [on("3.6.0")])
    assert versions(H200) == ["3.8.0", "3.6.0", "3.6.1"]
    assert versions(H100) == ["3.8.0", "3.6.1"]


def test_a_problem_is_stale_only_if_its_best_entry_is(bundle, tmp_path):
    assert [is_stale(on(version)) for version in ("3.8.1", "3.6.0")] == [False, True]
    profile = Profile(H100, (on("3.6.0"), on("3.8.0"), on("3.10.0", problem(batch=9))))
    described = describe_profile(tmp_path, profile)
    assert (described["measured"], described["stale"], described["triton"]) == (2, 1, ["3.6", "3.8", "3.10"])


def test_only_a_change_of_code_makes_an_entry_stale():
    plain = 'def f(x):\n    return asm(\n        """mov #1""", "#2", \'#3\')'
    explained = '"""A module."""\n\n' + plain.replace(":\n", ':\n    """It\'s\n    so."""\n    # "\n') + "  # it's"
    assert bare_code(explained) == plain


def test_no_code_of_the_kernels_is_taken_for_a_comment():
    def statements(source):
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)) and ast.get_docstring(node):
                del node.body[0]
        return [ast.dump(node) for node in tree.body]

    for path in (ROOT / "kernels").rglob("*.py"):
        source = path.read_text("utf-8")
        assert statements(bare_code(source)) == statements(source), path


def draw(rng, pass_):
    keys = rng.choice([2 ** rng.randrange(5, 16), rng.randrange(1, 40000)])
    return problem(
        pass_,
        batch=rng.choice([1, 2, 8, rng.randrange(1, 200)]),
        queries=rng.choice([1, 4]) if pass_ == "decode" else keys,
        keys=keys,
        heads=rng.choice([8, 32]),
        kv_heads=rng.choice([1, 8]),
        dim=rng.choice([96, 128]),
        dtype=rng.choice(["float16", "bfloat16"]),
        causal=rng.random() < 0.5,
        window=rng.choice([(-1, -1), (-1, -1), (255, -1)]),
    )


@pytest.mark.parametrize("pass_", ["forward", "backward", "decode"])
def test_the_tree_gives_the_order_of_a_full_sort(pass_):
    def distance(a, b):
        sizes = zip(nearest._coordinates(a), nearest._coordinates(b), strict=True)
        return sum(abs(x - y) for x, y in sizes) + nearest._feature_distance(a, b)

    rng = random.Random(0)
    stored = [draw(rng, pass_) for _ in range(400)]
    neighbours = nearest.Neighbours(stored)
    for wanted in [*stored[:5], *(draw(rng, pass_) for _ in range(15))]:
        ranked = sorted((other != wanted, distance(wanted, other), number) for number, other in enumerate(stored))
        assert list(neighbours.around(wanted)) == [number for _, gap, number in ranked if gap <= nearest.FARTHEST]


@pytest.mark.parametrize("varied", ["queries", "batch"])  # past a point, all batches have the same coordinates
def test_a_search_among_9000_entries_looks_at_few(monkeypatch, varied):
    neighbours = nearest.Neighbours([problem(**{varied: 2 * n}) for n in range(1, 9001)])
    looks, distance = [], nearest._Box.distance
    monkeypatch.setattr(nearest._Box, "distance", lambda box, point: looks.append(box) or distance(box, point))
    assert next(neighbours.around(problem(**{varied: 7001}))) == {"queries": 3500, "batch": 252}[varied]
    assert len(looks) < 100

"""Paths of the Hopper kernels that small problems do not take by default."""

import pytest
import torch
from support import assert_accurate, inputs_for, problem, python, recorded
from test_serving import assert_right, step_inputs

from flashtune.bench.run import results_of
from flashtune.core.kernel import Choice
from flashtune.kernels.hopper.decode.plan import Decode
from flashtune.measure.accuracy import Checker
from flashtune.measure.inputs import make_inputs, raise_scores
from flashtune.runtime import dispatch, passes
from flashtune.tune.space import all_candidates

pytestmark = pytest.mark.usefixtures("hopper_device")
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
FEATURES = {
    "causal": {"causal": True},
    "fp16": {"causal": True, "dtype": "float16"},
    "window": {"window": (300, 70)},
    "packed dropout": {"causal": True, "varlen": True, "dropout": 0.2},
    "padded softcap alibi": {"causal": True, "mask": "keys", "softcap": 5.0, "alibi": True},
}
LENGTHS = [(700, 700), (257, 1000), (900, 333), (64, 64)]


def forcing(wanted, **settings):
    candidates = all_candidates(wanted, dispatch.device_of(DEVICE))
    ours = (c for c in candidates if c.kernel.family == "hopper")
    choice = next(c.choice for c in ours if settings.items() <= vars(c.config).items())
    return passes.using(passes.Policy(forced={wanted.pass_: choice}, poison=True))


@pytest.mark.parametrize("name", FEATURES)
def test_four_warp_groups_each_skip_their_own_tiles(name):
    with forcing(problem("forward", **FEATURES[name]), warp_groups=4):
        for queries, keys in LENGTHS:
            assert_accurate(inputs_for(DEVICE, batch=3, queries=queries, keys=keys, **FEATURES[name]))


@pytest.mark.parametrize(
    ("group", "warp_groups", "features"),
    [
        (2, 4, {"causal": True}),
        (4, 2, {"causal": True, "dim": 128, "alibi": True, "sinks": True}),
        (24, 2, {"window": (100, 7), "dim": 80, "mask": "keys"}),
        (8, 2, {"causal": True, "dim": 256}),
    ],
    ids=str,
)
def test_the_heads_of_few_queries_share_a_tile(group, warp_groups, features):
    shape = {"heads": 2 * group, "kv_heads": 2, **features}
    with forcing(problem("forward", queries=64, **shape), warp_groups=warp_groups):
        for queries, keys in [(64, 700), (1, 130), (37, 30), (17, 1000)]:
            inputs = inputs_for(DEVICE, queries=queries, keys=keys, **shape)
            if "sinks" in inputs.tensors:  # over so few rows, their gradient is mostly rounding
                inputs.tensors["sinks"].requires_grad_(False)
            assert_accurate(inputs)


@pytest.mark.parametrize(("page_size", "dim"), [(16, 128), (64, 64), (256, 128), (128, 256)])
def test_a_window_may_begin_inside_a_page(page_size, dim):
    piece = min(page_size, 128)
    for left in (piece - 1, piece, 301):
        lengths = [(200, 1000), (33, 33 + left + 1), (130, 130 + left + piece - 1), (1, 777), (40, 50), (9, left + 12)]
        assert_right(step_inputs(DEVICE, lengths, page_size=page_size, dim=dim, window=(left, -1))[1])


@pytest.mark.parametrize(
    "features",
    [
        {"page_size": 16, "dim": 128, "window": (301, -1)},
        {"page_size": 128, "dim": 256, "fp8_queries": True},
        {"page_size": 5, "dim": 192, "v_dim": 128, "heads": 3},
        {"page_size": 32, "dim": 80, "dtype": "float16"},
    ],
    ids=str,
)
def test_prefill_widens_fp8_pages(features):
    with recorded() as ran:
        assert_right(step_inputs(DEVICE, [(200, 1000), (1, 777), (40, 50), (900, 901)], fp8_cache=True, **features)[1])
    assert [entry.kernel for entry in ran] == ["hopper.forward"]


@pytest.mark.parametrize(
    "features",
    [
        {"queries": 16, "page_size": 16, "dim": 128},
        {"queries": 9, "window": (100, -1), "sinks": True, "softcap": 3.0, "dim": 80, "page_size": 5},
        {"queries": 40, "draft": True, "alibi": True, "dtype": "float16", "dim": 24},
        {"queries": 12, "mask": "dense", "dim": 256},
        {"queries": 12, "mask": "keys", "causal": False, "dim": 40},
    ],
    ids=str,
)
def test_every_config_decodes_more_rows_than_half_a_tile(features):
    wanted = problem("decode", 4, keys=2100, heads=8, kv_heads=2, **{"causal": True} | features)
    checker, kernel = Checker(make_inputs(wanted, DEVICE, [2100, 40, 65, 1333], spread=2.0)), Decode()
    for config in kernel.configs(wanted, dispatch.device_of(DEVICE))[:: 1 if wanted.head_dim == 128 else 9]:
        with passes.using(passes.Policy({"decode": Choice.of(kernel, config)}, poison=True)):
            assert checker.refusal(checker.flashtune_results()) is None


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("slope", [1.0, -1.0, -0.05, 0.03, -3.0])
def test_four_warp_groups_redo_a_tile(dtype, slope):
    inputs = inputs_for(DEVICE, queries=1000, heads=16, causal=True, dtype=dtype)
    raise_scores(inputs, torch.arange(1000, device=DEVICE) * slope)
    with forcing(problem("forward", causal=True, dtype=dtype), warp_groups=4):
        assert_accurate(inputs)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", FEATURES)
def test_the_wide_backward_kernel(name, split):
    shape = {"batch": 3, "heads": 12, "kv_heads": 4, "dim": 200, "v_dim": 256, **FEATURES[name]}
    with forcing(problem(**shape), split_heads=split):
        for queries, keys in LENGTHS:
            assert_accurate(inputs_for(DEVICE, queries=queries, keys=keys, **shape))


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("window", [(1, 0), (255, 0), (300, 70), (1900, 0)])
def test_a_windowed_sweep_that_wraps_meets_every_query_once(dim, window):
    shape = {"queries": 2000, "heads": 4, "kv_heads": 2, "dim": dim, "window": window}
    with forcing(problem(**shape), split_heads=False):
        assert_accurate(inputs_for(DEVICE, **shape))


def assert_accurate_on_hopper(**shape):
    with recorded() as ran:
        for queries, keys in LENGTHS[:3]:
            assert_accurate(inputs_for(DEVICE, queries=queries, keys=keys, **shape))
    assert {entry.kernel for entry in ran} == {"hopper.forward", "hopper.backward"}


DIMS = [(8, 8), (24, 24), (72, 72), (96, 96), (112, 112), (160, 160), (192, 192), (192, 128), (128, 192), (64, 128)]


@pytest.mark.parametrize(("dim", "v_dim"), [*DIMS, (128, 32), (136, 72), (192, 64), (32, 256), (256, 64), (16, 64)])
def test_tiles_fit_any_pair_of_dims(dim, v_dim):
    assert_accurate_on_hopper(heads=4, kv_heads=2, dim=dim, v_dim=v_dim, causal=True)


@pytest.mark.parametrize("name", list(FEATURES)[1:])
@pytest.mark.parametrize(("dim", "v_dim"), [(192, 128), (80, 80)])
def test_odd_dims_with_every_feature(dim, v_dim, name):
    assert_accurate_on_hopper(batch=3, dim=dim, v_dim=v_dim, **FEATURES[name])


@pytest.mark.parametrize(("dim", "v_dim"), [(32, 32), (64, 64), (80, 80), (128, 128), (192, 128)])
@pytest.mark.parametrize("name", ["window", "packed dropout"])
def test_the_sums_of_long_sequences_are_not_counted(dim, v_dim, name, monkeypatch):
    monkeypatch.setattr("flashtune.kernels.hopper.backward.plan.LONGEST_COUNTED", 0)
    assert_accurate_on_hopper(batch=3, dim=dim, v_dim=v_dim, **FEATURES[name])


@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_deterministic_gives_the_same_bits_with_every_feature(dim, name):
    shape = {"heads": 6, "kv_heads": 2, "dim": dim, "deterministic": True, **FEATURES[name]}
    assert_accurate_on_hopper(batch=3, **shape)
    inputs, runs = inputs_for(DEVICE, batch=3, queries=3000, **shape), []
    for _ in range(5):
        torch.manual_seed(0)
        runs.append(results_of(inputs.run, inputs))
    assert all(torch.equal(runs[0][name], run[name]) for run in runs[1:] for name in run)


@pytest.mark.parametrize("dim", [64, 128])
def test_queries_that_no_tile_of_keys_visits_get_a_zero_gradient(dim):
    with passes.using(passes.Policy(poison=True)):
        results = assert_accurate(inputs_for(DEVICE, queries=900, keys=200, dim=dim, causal=True))
    assert not results["d_q"][:, :700].any()


# Each runs in a process of its own, which a deadlock would not take the other tests down with.
FEW_SMS = """
import torch
from torch.cuda.green_contexts import GreenContext
from support import inputs_for
from flashtune.bench.run import results_of

green = GreenContext.create(num_sms=8, device_id=0)
for dim in (64, 128, 256):
    for deterministic in (True, False):
        shape = dict(queries=4096, heads=6, kv_heads=2, dim=dim, causal=True, deterministic=deterministic)
        inputs = inputs_for("cuda", **shape)
        expected = results_of(inputs.run, inputs)
        torch.cuda.synchronize()
        green.set_context()
        with torch.autograd.set_multithreading_enabled(False):  # autograd's thread is in the primary context
            found = results_of(inputs.run, inputs)
        torch.cuda.synchronize()
        green.pop_context()
        slack = 0 if deterministic else 0.01
        print(all(torch.allclose(found[name], expected[name], slack, slack) for name in found), flush=True)
"""
FAULTY_OFFSETS = """
import torch
from support import assert_accurate, inputs_for

torch.manual_seed(0)
torch.autograd.set_multithreading_enabled(False)  # autograd's thread can abort a process that exits just after it
for dim, deterministic in ((64, False), (128, True), (256, True)):
    shape = dict(batch=6, queries=900, heads=6, kv_heads=2, dim=dim, deterministic=deterministic)
    shape |= dict(causal=True, varlen=True, dropout=0.2)
    inputs = inputs_for("cuda", **shape)
    for _ in range(40):
        for name in ("cu_seqlens_q", "cu_seqlens_k"):
            inputs.tensors[name].random_(-300, len(inputs.tensors["q"]) + 300)
        inputs.run().backward(inputs.d_out)
    assert_accurate(inputs_for("cuda", **shape))
    print(True, flush=True)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("script", [FEW_SMS, FAULTY_OFFSETS], ids=["few SMs", "faulty offsets"])
def test_no_wait_between_programs_deadlocks(script):
    done = python("-c", script, timeout=200)
    assert done.returncode == 0 and set(done.stdout.split()) == {"True"}, done.stdout + done.stderr

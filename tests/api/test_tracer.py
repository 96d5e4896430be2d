"""A function means what it means to PyTorch, or is refused by name: as Python, in torch.compile and as a graph."""

import numpy
import pytest
import torch
from support import problem, randn, recorded
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import flex_attention as pytorch

import flashtune
from flashtune.api.replay import replay
from flashtune.api.tracing import trace
from flashtune.formulas.derivative import by_loads
from flashtune.formulas.faults import fault_of
from flashtune.formulas.ranges import natural_shapes
from flashtune.formulas.text import parse
from flashtune.trace.recorder import TRACE_VARIABLE, Recorder
from flashtune.trace.summary import summarise

pytestmark = [pytest.mark.usefixtures("cpu_path"), pytest.mark.filterwarnings("ignore:flex_attention called without")]
CPU, ROWS = torch.device("cpu"), torch.arange(32)
TIMES, COARSE, BYTES = 1.7e9 + 7 * ROWS.double(), (ROWS % 5 / 10).bfloat16(), (ROWS * 8).byte()
LEARNED = torch.linspace(0, 1, 64).view(2, 32).requires_grad_()


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        return x if factor is None else x * factor

    @staticmethod
    def backward(context, gradient):
        return -gradient, None


def frozen(s, b, h, i, j):
    with torch.no_grad():
        gain = 1 - 2 * s.sigmoid() + LEARNED[h][j]
    return s * gain


def aliased(s, b, h, i, j):
    first = s * 2
    alias, copy = first.float(), first.to(torch.float32, False, True)
    first += j / 8
    alias *= -1
    return first + copy / 4


def guarded(s, b, h, i, j):
    try:
        return s.atan()
    except Exception:
        return s


def changed_after_reading(s, b, h, i, j):
    gain = torch.ones(())
    result = s * gain
    gain += 1
    return result


def changed_without_gradient(s, b, h, i, j):
    result = s * 2
    with torch.no_grad():
        result *= 3
    return result


CASTS = [
    lambda x, s: x.to(float),
    lambda x, s: (x / 2).to(int),
    lambda x, s: x.to(bool) * 1.0,
    lambda x, s: (x / 2).type(torch.LongTensor),
    lambda x, s: x.type("torch.DoubleTensor"),
    lambda x, s: x.type_as(other=s),
    lambda x, s: x.to(tensor=s),
    lambda x, s: x.to("cpu", torch.half, non_blocking=True),
    lambda x, s: x.to(TIMES),
    lambda x, s: torch.as_tensor(x, dtype=torch.float32),
]
KNOWN = {
    **{
        f"cast-{n}": lambda s, b, h, i, j, cast=cast: s + 2 ** -cast(h + 1, s) * (j - i) for n, cast in enumerate(CASTS)
    },
    "float64": lambda s, b, h, i, j: s - (TIMES[i] - TIMES[j]).abs() / 7 + (TIMES[j] > 1_700_000_070.5),
    "bfloat16": lambda s, b, h, i, j: s + 2 * (COARSE[j] <= 0.3) + COARSE[j] * (j + 250) % 3,
    "uint8": lambda s, b, h, i, j: s + (BYTES[i] - BYTES[j]) / 64 + (BYTES[j] < 300),
    "no_grad": frozen,
    "data": lambda s, b, h, i, j: s * s.data,
    "alias": aliased,
    "types": lambda s, b, h, i, j: (
        s * (torch.is_tensor(j) + (type(j) is torch.Tensor) + s.is_floating_point() + j.ndim)
    ),
    "numbers": lambda s, b, h, i, j: s * numpy.float32(0.5) + torch.tensor(3) * j.new_full((), 2.7) * j / 50,
    "guards": lambda s, b, h, i, j: s + torch.where(j < 9, TIMES[:9][j.clamp(max=8)] % 5, 0),
}
UNKNOWN = {
    "autograd.Function": lambda s, b, h, i, j: Reversal.apply(s, 1.0),
    "an autograd.Function": lambda s, b, h, i, j: Reversal.apply(s, None),
    "atan": guarded,
    "in-place operation add_ on a tensor that has been read": changed_after_reading,
    "in-place operation mul_ runs under no_grad": changed_without_gradient,
    "in-place operation add_ puts": lambda s, b, h, i, j: s + (j + 1).add_(0.5),
    "random operation rand": lambda s, b, h, i, j: s + torch.rand(()),
    "round with these arguments": lambda s, b, h, i, j: torch.round(s, decimals=1),
    "argument requires_grad": lambda s, b, h, i, j: s + torch.ones_like(s, requires_grad=True),
    "register_hook": lambda s, b, h, i, j: s.register_hook(torch.neg) and s,
    "operation view": lambda s, b, h, i, j: s.view(torch.int32),
    "complex64": lambda s, b, h, i, j: s.to(torch.complex64),
    "no slice": lambda s, b, h, i, j: s + TIMES[j, True],
}


def with_gradient(attend, score_mod):
    torch.manual_seed(0)
    q, k, v = (randn("cpu", 1, 2, 32, 16, dtype=torch.float32, grad=True) for _ in range(3))
    out = attend(q, k, v, score_mod)
    return out, torch.autograd.grad(out.square().sum(), q)[0]


def textbook(q, k, v, score_mod):
    heads = [score_mod(q[0, h] @ k[0, h].mT / 4, ROWS[0], ROWS[h], ROWS[:, None], ROWS) for h in range(2)]
    return torch.stack(heads).float().softmax(-1) @ v


def compiled(*arguments):
    torch.compiler.reset()
    return torch.compile(flashtune.flex_attention, fullgraph=True, backend="aot_eager")(*arguments)


@pytest.mark.parametrize("name", KNOWN)
def test_it_has_pytorchs_value_and_gradient(name):
    expected = with_gradient(textbook, (lambda s, *_: s * 3) if name == "types" else KNOWN[name])
    torch.testing.assert_close(with_gradient(flashtune.flex_attention, KNOWN[name]), expected, atol=1e-4, rtol=1e-4)


def everything(s, *at):
    return sum(KNOWN[name](s, *at) for name in ("cast-0", "cast-3", "cast-5", "float64", "no_grad", "alias")) / 4


def test_so_it_has_inside_torch_compile():
    found, expected = (with_gradient(attend, everything) for attend in (compiled, textbook))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    for words in ("autograd.Function", "an autograd.Function"):
        with pytest.raises(Exception, match=r"not support.*autograd.[Ff]unction"):
            with_gradient(compiled, UNKNOWN[words])


@pytest.mark.parametrize("words", UNKNOWN)
def test_all_else_is_refused_by_name(words):
    with pytest.raises(ValueError, match=words):
        with_gradient(flashtune.flex_attention, UNKNOWN[words])


def test_an_autograd_function_may_run_where_no_gradient_passes_through_it():
    assert trace(lambda s, b, h, i, j: s + Reversal.apply(j, 2), "score_mod", CPU).text == "score + (key * 2)"
    with torch.no_grad():
        assert trace(UNKNOWN["autograd.Function"], "score_mod", CPU).text == "score * 1.0"
        assert trace(UNKNOWN["an autograd.Function"], "score_mod", CPU).text == ""


def test_no_gradient_reaches_what_is_read_under_no_grad():
    assert list(by_loads(parse(trace(frozen, "score_mod", CPU).text), [0])) == []


def test_a_scalar_on_the_cpu_is_a_number_beside_a_gpus_tensors():
    start = torch.tensor(1.7e9 + 0.5, dtype=torch.float64)
    found = trace(lambda b, h, i, j: torch.full_like(start + j, start) > j, "mask_mod", torch.device("cuda"))
    assert found == ("float64(1700000000.5) > float64(key)", {})


def test_equal_numbers_of_other_types_or_signs_are_told_apart():
    def text(number):
        return trace(lambda s, b, h, i, j: s / (j * number), "score_mod", CPU).text

    assert len({text(number) for number in (0, 0.0, -0.0, False)}) == 4


def graph_of(function):
    with torch._dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex():
        return make_fx(lambda s, b, h, i, j: function(s, b, h, i, j))(
            torch.zeros(()), *torch.zeros(4, dtype=torch.int64)
        )


def test_a_graph_of_atens_operators_gives_the_same_formula():
    for name in ("cast-0", "cast-1", "cast-2", "cast-3", "cast-7", "float64", "uint8", "alias"):
        assert replay(graph_of(KNOWN[name]), "score_mod", (), CPU).text == trace(KNOWN[name], "score_mod", CPU).text


def test_an_operator_of_another_library_is_not_taken_for_its_namesake():
    library = torch.library.Library("namesakes", "FRAGMENT")
    library.define("exp(Tensor x) -> Tensor")
    library.impl("exp", torch.neg, "CompositeExplicitAutograd")
    with pytest.raises(ValueError, match="operation exp"):
        replay(graph_of(lambda s, b, h, i, j: torch.ops.namesakes.exp(s)), "score_mod", (), CPU)


def test_pytorchs_own_graphs_are_replayed_or_refused(monkeypatch):
    """These are what the switch gets. Its tests check that a refusal leaves the call to PyTorch."""
    monkeypatch.setattr(pytorch, "_validate_device", lambda *_: None)  # it bars training on the CPU

    def replayed(score_mod):
        def backend(graph, _):
            call = next(node for node in graph.graph.nodes if node.target is pytorch.flex_attention_hop)
            captured = [one.meta["grapharg"].example for one in call.args[7]]
            graphs.append((getattr(graph, call.args[3].target), "score_mod", captured, CPU))
            return lambda *_: (q,)

        graphs, q = [], torch.zeros(1, 1, 32, 16, requires_grad=True)
        torch.compiler.reset()
        torch.compile(lambda q: pytorch.flex_attention(q, q, q, score_mod), backend=backend, fullgraph=True)(q)
        return replay(*graphs[0]).text

    assert replayed(everything) == trace(everything, "score_mod", CPU).text
    with pytest.raises(ValueError, match="autograd_function_apply"):
        replayed(UNKNOWN["autograd.Function"])


@pytest.mark.parametrize(
    "text",
    [
        "t0: float32; score + t0[minimum(maximum(query - key, -16), 15) + 16]",
        "t0: bool; t0[query // 4] | t0[(query - key) % 32]",
        "score + query // (key + 1)",
    ],
)
def test_what_cannot_fail_is_not_checked(text):
    assert fault_of(parse(text), {0: (32,)}, problem(queries=128).last_positions) is None


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, i, j: s + torch.where(j < 9, COARSE[:9][j], 0),
        lambda s, b, h, i, j: s + ((j < 9) & (COARSE[:9][j] > 0)) * COARSE[j],
        lambda s, b, h, i, j: s + ((COARSE[:9][j] > 0) | (j >= 9)) * (j < 9) * COARSE[j],
    ],
)
def test_a_guarded_read_past_the_end_is_harmless(score_mod):
    expected = with_gradient(textbook, lambda s, b, h, i, j: s + COARSE[j] * (j < 9))
    torch.testing.assert_close(with_gradient(flashtune.flex_attention, score_mod), expected)


def test_made_up_tensors_are_never_read_past_their_end():
    formula = parse("t0: float32; t1: int64; t0[query * 128 + key] + t0[key] + t0[t1[query] + key]")
    assert natural_shapes(formula, problem(queries=128).last_positions) == {0: (128 * 128,), 1: (128,)}


def test_steps_that_differ_in_a_number_are_one_row_of_a_trace(tmp_path, monkeypatch):
    monkeypatch.setenv(TRACE_VARIABLE, str(tmp_path))
    recorder = Recorder()
    for offset in range(300):
        recorder.count(
            recorder.shape(problem("decode", queries=1, keys=300, score_mod=f"score + (key - {offset})"), "flex", CPU)
        )
    for window in (16, 64):
        recorder.count(recorder.shape(problem("forward", mask_mod=f"query - key < {window}"), "flex", CPU))
    found = {
        (row.problem.score_mod[:12], row.problem.keys, row.problem.mask_mod, row.calls)
        for row in summarise(tmp_path).rows
    }
    assert found == {("score + (key", 300, "", 300), *(("", 130, f"query - key < {n}", 1) for n in (16, 64))}


def attend_switched(switched, score_mod, block_mask=None, backend=None):
    """Whether flashtune took PyTorch's call. It must give the same either way."""
    q, attend = torch.randn(2, 2, 32, 16, **switched), pytorch.flex_attention
    torch.compiler.reset()
    with recorded() as ran:
        found = (torch.compile(attend, backend=backend) if backend else attend)(q, q, q, score_mod, block_mask)
    flashtune.disable()
    expected = attend(q, q, q, score_mod, block_mask)
    flashtune.enable()
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=5e-3)
    return bool(ran)


def test_the_switch_takes_only_what_is_known(switched):
    times, coarse = TIMES.to(switched["device"]), COARSE.to(switched["device"])

    def known(s, b, h, i, j):
        return s + 2 ** -(h + 1).to(float) * (times[j] - times[i]).abs() / -7 + (coarse[j] <= 0.3) + coarse[j] * 3

    assert attend_switched(switched, known)
    assert not attend_switched(switched, guarded)


def test_an_eager_call_under_the_switch_follows_the_mask_mod_and_not_the_lists(switched):
    def by_sequence(b, h, i, j):
        return j < 4 + 20 * b + h

    mask = pytorch.create_block_mask(by_sequence, None, None, 32, 32, switched["device"], BLOCK_SIZE=16)
    assert attend_switched(switched, None, mask)
    assert attend_switched(switched, lambda s, b, h, i, j: s * 2, mask)

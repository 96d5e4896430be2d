"""flex_attention means what PyTorch's does, composes with its compiler, and names what it cannot do."""

import math

import pytest
import torch
from flex_mods import MASK_MODS, SCORE_MODS, flex_inputs
from support import randn, recorded
from torch.nn.attention import flex_attention as pytorch

import flashtune
from flashtune.core.errors import FlashtuneError

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.usefixtures("cpu_path"), pytest.mark.filterwarnings("ignore:flex_attention called without")]


def qkv(device="cpu", heads=2, length=40, grad=False):
    return [randn(device, 2, count, length, 16, dtype=torch.float32, grad=grad) for count in (heads, 2, 2)]


def causal(length=40, device="cpu"):
    return pytorch.create_block_mask(lambda b, h, q, k: q >= k, None, None, length, length, device)


def test_the_results_are_those_of_pytorch():
    (q, k, v), table = qkv(heads=4), torch.randn(4, 40)
    window = pytorch.and_masks(lambda b, h, q, k: q - k < 9, pytorch.or_masks(lambda b, h, q, k: q > k))
    options = {
        "score_mod": lambda s, b, h, q, k: s + table[h][q - k],
        "block_mask": pytorch.create_block_mask(window, 2, None, 40, 40, "cpu"),
        "scale": 0.3,
        "enable_gqa": True,
        "return_aux": pytorch.AuxRequest(lse=True),
    }
    (out, aux), expected = (module.flex_attention(q, k[:1], v[:1], **options) for module in (flashtune, pytorch))
    torch.testing.assert_close((out, aux.lse), (expected[0], expected[1].lse), atol=1e-5, rtol=1e-5)


def test_max_scores():
    (q, k, v), wanted = qkv(DEVICE), pytorch.AuxRequest(max_scores=True)
    _, aux = flashtune.flex_attention(q, k, v, lambda s, b, h, q, k: s - k, causal(device=DEVICE), return_aux=wanted)
    scores = (q @ k.mT / 4 - torch.arange(40, device=DEVICE)).where(q.new_ones(40, 40).tril() > 0, -math.inf)
    assert aux.lse is None
    torch.testing.assert_close(aux.max_scores, scores.amax(-1))


def test_what_a_function_reads_is_seen_to_change():
    (q, k, v), state = qkv(), {"factor": 0.5, "table": torch.randn(40), "function": torch.tanh}

    def score_mod(s, b, h, q, k):
        return state["function"](s * state["factor"]) + state["table"][k] + (q // state.get("period", 3) == k)

    for change in ({}, {"factor": 1.0}, {"table": torch.randn(40).half()}, {"function": torch.sin}, {"period": 5}):
        state |= change
        bias = state["table"].float() + (torch.arange(40)[:, None] // state.get("period", 3) == torch.arange(40))
        expected = (state["function"](q @ k.mT / 4 * state["factor"]) + bias).softmax(-1) @ v
        torch.testing.assert_close(flashtune.flex_attention(q, k, v, score_mod), expected)


def test_what_is_computed_from_captured_tensors_passes_its_gradient_on():
    (q, k, v), embedding = qkv(), torch.nn.Embedding(40, 2)
    outs = (
        flashtune.flex_attention(q, k, v, lambda s, b, h, q, k: s + (embedding.weight.T * 2)[h, k]),
        (q @ k.mT / 4 + embedding.weight.T[:, None] * 2).softmax(-1) @ v,
    )
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), embedding.weight) for out in outs))


TABLE = torch.randn(2, 40)


@pytest.mark.parametrize(
    ("score_mod", "words"),
    [
        (lambda s, b, h, q, k: torch.lgamma(s), "the operation lgamma"),
        (lambda s, b, h, q, k: s.cumsum(0), "the operation cumsum"),
        (lambda s, b, h, q, k: s if q > k else -s, "`if`"),
        (lambda s, b, h, q, k: math.exp(s), "`math`"),
        (lambda s, b, h, q, k: s.detach().add_(1), "in-place operation add_"),
        (lambda s, b, h, q, k: s + TABLE[h], r"shape \(40,\) as a scalar"),
        (lambda s, b, h, q, k: s + TABLE[h, s], "indexes a tensor with a float32"),
        (lambda s, b, h, q, k: s + TABLE[h, 40], "out of bounds"),
        (lambda s, b, h, q, k: s + q // 0, "by zero"),
        (lambda s, b, h, q, k: None, "returns a NoneType"),
        (lambda s, b, h, q, k: sum(s * n for n in range(400)), "more than 512 operations"),
        (lambda s, b, h, q, k: sum(torch.randn(40)[k] for _ in range(9)), "more than 8 tensors"),
        (lambda b, h, q, k: q >= k, r"function of \(score, batch, head, query, key\)"),
    ],
)
def test_what_it_cannot_do_is_named(score_mod, words):
    with pytest.raises((ValueError, TypeError, IndexError), match=words):
        flashtune.flex_attention(*qkv(), score_mod)


def test_bad_arguments_are_named():
    q, k, v = qkv(heads=4)
    with pytest.raises(ValueError, match="enable_gqa"):
        flashtune.flex_attention(q, k, v)
    with pytest.raises(ValueError, match="made for"):
        flashtune.flex_attention(k, k, v, block_mask=causal(41))
    with pytest.raises(TypeError, match="BlockMask"):
        flashtune.flex_attention(k, k, v, block_mask=torch.ones(40, 40))
    with pytest.raises(ValueError, match=r"block_mask.*shape"):
        flashtune.flex_attention(k, k, v, block_mask=pytorch.create_block_mask(causal().mask_mod, 3, 1, 40, 40, "cpu"))
    with pytest.raises(ValueError, match=r"a tensor that score_mod reads.*meta"):
        flashtune.flex_attention(k, k, v, lambda s, b, h, q, k: s + TABLE.to("meta")[h, k])


@pytest.mark.parametrize(("score", "mask"), [("t5", "documents"), ("learned-softcap", None), ("two-reads", "prefix")])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_it_compiles_whole(backend, score, mask):
    inputs = flex_inputs("cpu", SCORE_MODS[score], MASK_MODS.get(mask), queries=50, dim=16, dtype="float32")
    function, tensors, options = inputs.public_call()
    torch.compiler.reset()
    outs = [one(*tensors, **options) for one in (function, torch.compile(function, fullgraph=True, backend=backend))]
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out, list(inputs.leaves.values()), inputs.d_out) for out in outs))


def test_inductor_takes_changing_lengths_and_numbers():
    slopes = torch.rand(2, device=DEVICE, requires_grad=True)

    def layer(q, k, v, block_mask, factor):
        doubled, length = slopes * 2, q.shape[2]

        def score_mod(s, b, h, q, k):
            return s * factor + doubled[h] * (k - q) / length

        return flashtune.flex_attention(q * 2, k, v, score_mod, block_mask).sin()

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True)
    for length, factor in ((40, 0.5), (150, 0.25), (300, 2.0)):
        arguments = *qkv(DEVICE, length=length, grad=True), causal(length, DEVICE), factor
        outs = layer(*arguments), compiled(*arguments)
        torch.testing.assert_close(*outs, atol=1e-4, rtol=1e-4)
        gradients = (torch.autograd.grad(out.sum(), [*arguments[:3], slopes]) for out in outs)
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_vmap_autocast_checkpointing_and_export():
    (q, k, v), tables, mask = qkv(grad=True), torch.randn(3, 40, requires_grad=True), causal()

    def attend(table):
        return flashtune.flex_attention(q, k, v, lambda s, b, h, q, k: s + table[k] * b, mask)

    torch.testing.assert_close(torch.vmap(attend)(tables), torch.stack([attend(table) for table in tables]))
    outs = attend(tables[0]), torch.utils.checkpoint.checkpoint(attend, tables[0], use_reentrant=False)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), [q, tables]) for out in outs))
    with torch.autocast("cpu", torch.bfloat16):
        assert attend(tables[0]).dtype == torch.bfloat16

    class Layer(torch.nn.Module):
        def forward(self, q, table):
            return flashtune.flex_attention(q, q, q, lambda s, b, h, q, k: s + table[k])

    exported = torch.export.export(Layer(), (q, tables[0])).module()
    torch.testing.assert_close(exported(k, tables[1]), Layer()(k, tables[1]))


def test_explain_and_few_queries():
    (q, k, v), options = qkv(length=400), {"score_mod": lambda s, b, h, q, k: s - k / 100}
    assert " score=" in str(flashtune.explain(flashtune.flex_attention, q, k, v, **options))
    with recorded() as ran:
        found = flashtune.flex_attention(q[:, :, :1], k, v, **options)
    torch.testing.assert_close(found, flashtune.flex_attention(q, k, v, **options)[:, :, :1])
    assert ran[0].call.problem.pass_ == "decode"


@pytest.mark.gpu
def test_deterministic_mode_refuses_only_the_gradients_of_captured_tensors():
    (q, k, v), table, mask = qkv("cuda", grad=True), torch.randn(40, device="cuda"), causal(device="cuda")

    def step():
        flashtune.flex_attention(q, k, v, lambda s, b, h, q, k: s + table[k], mask).sum().backward()

    torch.use_deterministic_algorithms(True)
    try:
        step()
        table.requires_grad_()
        with pytest.raises(FlashtuneError, match="Detach them"):
            step()
    finally:
        torch.use_deterministic_algorithms(False)

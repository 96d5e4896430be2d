"""The switch, in this process: what it takes over, and what it leaves to PyTorch."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import entry, problem, recorded
from torch import nn
from torch.nn.attention import SDPBackend, activate_flash_attention_impl, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa  # held before the switch is on
from torch.testing import assert_close

import flashtune
from flashtune.core.counts import counts
from flashtune.hardware.cards import CARDS
from flashtune.integrations.switch import verdict
from flashtune.runtime.request import Options
from flashtune.runtime.shape_class import Layout
from flashtune.store import files, lookup
from flashtune.store.lookup import installed_triton

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def close(found, wanted):
    tolerance = 2e-2 if torch.cuda.is_available() else 1e-4
    assert_close(found, wanted, atol=tolerance, rtol=tolerance)


def with_gradients(function, *leaves):
    out = function(*leaves)
    return [out, *(torch.autograd.grad(out.float().square().sum(), leaves) if out.requires_grad else ())]


def compare(function, *leaves):
    """With the switch on, and off. Returns the passes that ran on flashtune's kernels."""
    with recorded() as ran:
        found = with_gradients(function, *leaves)
        flashtune.disable()
        count, wanted = len(ran), with_gradients(function, *leaves)
    flashtune.enable()
    close(found, wanted)
    assert len(ran) == count and all(prepared.kernel != "pytorch" for prepared in ran)
    return [prepared.call.problem.pass_ for prepared in ran]


def tensors(like, *shapes):
    return [torch.randn(shape, **like, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_sdpa_is_taken_over_however_it_is_held(switched, mode):
    qkv, wanted = tensors(switched, (1, 4, 20, 16), *[(1, 2, 30, 16)] * 2), ["forward", "backward"]
    with mode():
        passes = compare(lambda *t: sdpa(*t, is_causal=True, scale=0.3, enable_gqa=True), *qkv)
    assert passes == wanted[: 1 + (mode is nullcontext)]


def test_masks_leading_axes_and_autocast(switched):
    x, padding = *tensors(switched, (2, 2, 24, 16)), torch.arange(24, device=switched["device"])[None] < 20
    assert compare(lambda x: sdpa(x, x, x, padding), x)
    assert compare(lambda x: sdpa(x[0], x[1], x[1]), x)
    compare(lambda x: sdpa(x[:, :, :5], x, x, causal_lower_right(5, 24)), x)
    with torch.autocast(switched["device"], torch.bfloat16), recorded() as ran:
        assert sdpa(x.float(), x.float(), x).dtype == torch.bfloat16 and ran


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_follows_the_switch(switched, dynamic):
    function = torch.compile(
        lambda x: 2 * sdpa(x, x, x, is_causal=True), fullgraph=True, dynamic=dynamic, backend="aot_eager"
    )
    assert compare(function, *tensors(switched, (2, 2, 20, 16))) == ["forward", "backward"]


def test_what_flashtune_cannot_do_stays_with_pytorch(switched):
    (x,) = tensors(switched, (1, 2, 12, 16))
    wide = x.double()
    assert not compare(lambda x: sdpa(x, x, x), wide)
    assert not compare(lambda x: sdpa(x[:, :, :0], x, x), x)
    assert not compare(torch.func.grad(lambda x: sdpa(x, x, x).sum()), x.detach())
    with sdpa_kernel(SDPBackend.MATH):
        assert not compare(lambda x: torch.autograd.grad(sdpa(x, x, x).sum(), x, create_graph=True)[0], x)
        assert "math back end" in str(flashtune.explain(sdpa, x, x, x))
    with pytest.raises(RuntimeError, match=r"[Ee]xpected"):
        sdpa(x, wide, x)
    assert counts[verdict.UNSUPPORTED] == 3
    assert flashtune.explain(sdpa, x, x, x).passes["forward"].kernel.endswith(".forward")


def test_an_exported_program_needs_no_flashtune(switched):
    class Model(nn.Module):
        def forward(self, x):
            return sdpa(x, x, x)

    program = torch.export.export(Model(), (torch.randn(1, 2, 12, 16, **switched),))
    assert "flashtune" not in program.graph_module.code + program.run_decompositions().graph_module.code


@pytest.mark.parametrize("nested", [False, True])
def test_a_transformer_encoder_with_padding(switched, nested):
    layer = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0, batch_first=True, **switched)
    model, (x,) = nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested), tensors(switched, (3, 20, 32))
    padding = (torch.arange(20) >= torch.tensor([[20], [7], [13]])).to(x.device)
    trained = compare(lambda x: model(x, src_key_padding_mask=padding), x)
    assert x.is_cuda or trained == ["forward"] * 2 + ["backward"] * 2  # there the mask is dense, and is passed on
    with torch.no_grad():
        assert compare(lambda x: model.eval()(x, src_key_padding_mask=padding), x) == ["forward"] * 2
        assert compare(model, x) == ["forward"] * 2
        causal = torch.ones(20, 20, dtype=torch.bool, device=x.device).triu(1)
        assert compare(lambda x: model(x, causal, padding), x) or x.is_cuda
        assert not compare(lambda x: layer.eval().self_attn(x, x, x)[1], x)


@pytest.mark.parametrize("causal", [False, True])
def test_jagged_tensors_run_as_a_packed_batch(switched, causal):
    offsets, (values,) = torch.tensor([0, 5, 22], device=switched["device"]), tensors(switched, (22, 2, 16))

    def jagged(values):
        x = torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, 2)
        return (sdpa(x, x, x, is_causal=causal) + x).transpose(1, 2).values()

    def one_by_one(values):
        parts = [part.transpose(0, 1).double() for part in values.split([5, 17])]
        return torch.cat([sdpa(x, x, x, is_causal=causal) + x for x in parts], 1).transpose(0, 1).to(values.dtype)

    with recorded() as ran:
        close(with_gradients(jagged, values), with_gradients(one_by_one, values))
    assert [prepared.call.problem.varlen for prepared in ran] == [True, True]


def test_autocast_leaves_jagged_tensors_in_float64(switched):
    offsets, (values,) = torch.tensor([0, 5, 22], device=switched["device"]), tensors(switched, (22, 2, 16))
    x, wide = (
        torch.nested.nested_tensor_from_jagged(one, offsets).transpose(1, 2) for one in (values, values.double())
    )
    with torch.no_grad(), torch.autocast(switched["device"], torch.float16), recorded() as ran:
        assert sdpa(x, x, x).dtype == torch.float16 and len(ran) == 1
        assert sdpa(wide, wide, wide).dtype == torch.float64


def test_varlen_attn(switched):
    from torch.nn.attention.varlen import varlen_attn

    qkv = tensors(switched, *[(22, 2, 16)] * 3)
    packing = *[torch.tensor([0, 5, 22], dtype=torch.int32, device=switched["device"])] * 2, 17, 17
    causal = {"window_size": (-1, 0)} if "window_size" in varlen_attn.__annotations__ else {"is_causal": True}
    with recorded() as ran:
        found = with_gradients(lambda *t: varlen_attn(*t, *packing, **causal), *qkv)
    assert len(ran) == 2
    close(found, with_gradients(lambda *t: flashtune.flash_attn_varlen_func(*t, *packing, causal=True), *qkv))


def test_varlen_attn_over_pages(switched):
    from torch.nn.attention.varlen import varlen_attn

    if "block_table" not in varlen_attn.__annotations__:
        pytest.skip("this PyTorch's takes no pages")
    q, k, v = (x.detach() for x in tensors(switched, (12, 2, 16), *[(4, 16, 2, 16)] * 2))
    offsets, used, table = (torch.tensor(x, device=q.device).int() for x in ([0, 11, 12], [20, 9], [[3, 1], [0, 2]]))
    arguments, paging = (q, k, v, offsets, None, 11, 32), {"seqused_k": used, "block_table": table}
    close(varlen_attn(*arguments, **paging), flashtune.flash_attn_varlen_func(*arguments, **paging))


@pytest.mark.parametrize("backend", [None, "inductor" if torch.cuda.is_available() else "aot_eager"])
def test_flex_attention(switched, monkeypatch, backend):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)  # it bars CPU training
    *qkv, table = tensors(switched, (2, 4, 40, 16), *[(2, 2, 40, 16)] * 2, (4, 40))
    document = torch.arange(40, device=table.device) // 15
    mask = create_block_mask(lambda b, h, i, j: document[i] == document[j], None, None, 40, 40, table.device)

    def attend(function, q, k, v, table):
        biased = function(q, k, v, lambda s, b, h, i, j: s + table[h, (i - j).abs()], mask, 0.3, True, True)
        return biased[0] * biased[1][..., None].to(q.dtype) / 4 + function(q, k, v, enable_gqa=True)

    theirs = partial(attend, flex_attention)
    theirs = torch.compile(theirs, fullgraph=True, backend=backend) if backend else theirs
    with recorded() as ran:
        found = with_gradients(theirs, *qkv, table)
    assert [prepared.call.problem.pass_ for prepared in ran] == ["forward"] * 2 + ["backward"] * 2
    close(found, with_gradients(partial(attend, flashtune.flex_attention), *qkv, table))
    plain = [tensor.detach() for tensor in (*qkv, table)]
    assert compare(theirs, *plain) == ["forward"] * 2
    with torch.inference_mode():
        compare(theirs, *plain)
    assert not compare(lambda q: flex_attention(q, q, q, lambda s, *_: s.atan()), plain[0])


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_provider(switched, dropout):
    flashtune.disable()
    activate_flash_attention_impl("flashtune")
    try:
        qkv = tensors(switched, *[(2, 2, 20, 16)] * 3)

        def flash(*qkv):
            torch.manual_seed(0)
            if qkv[0].is_cuda:
                with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                    return sdpa(*qkv, None, dropout, True)
            rows = (x.transpose(1, 2) for x in qkv)
            return torch.ops.aten._flash_attention_forward(*rows, None, None, 20, 20, dropout, True, False)[
                0
            ].transpose(1, 2)

        with recorded() as ran:
            found = with_gradients(flash, *qkv)
    finally:
        torch.nn.attention._registry._FLASH_ATTENTION_ACTIVE[1].remove()
    torch.manual_seed(0)
    close(found, with_gradients(lambda *t: flashtune.scaled_dot_product_attention(*t, None, dropout, True), *qkv))
    assert len(ran) == 2


@pytest.fixture
def judge(monkeypatch):
    """Gives the verdict for a card that is not present."""
    monkeypatch.setattr(verdict, "INTERPRETED", False)
    monkeypatch.setattr("flashtune.kernels.common.gluon_base.INTERPRETED", False)

    def judge(card, options, dtype=torch.bfloat16, length=4096, queries=None, against_pytorch=True):
        monkeypatch.setattr(verdict, "cuda_device", lambda _: CARDS[card].device)
        x = torch.empty(4, length, 16, 128, device="meta")
        layouts = dict.fromkeys("qkv", Layout(x.shape, x.stride(), dtype, torch.device("cuda:0"), 0))
        layouts["q"] = layouts["q"]._replace(shape=(4, queries or length, 16, 128))
        return verdict._judge(layouts, options, against_pytorch) or None

    return judge


def test_unmeasured_it_takes_only_what_a_fast_kernel_runs(judge):
    assert judge("h100", Options(training=True)) is None
    assert judge("a100", Options(), length=256) is None
    assert "not hopper.forward: it takes only" in judge("h100", Options(), torch.float32)
    assert judge("a100", Options(training=True)) is None
    assert "not ampere.backward" in judge("a100", Options(training=True, deterministic=True))
    assert "no fast kernels for the NVIDIA B200" in judge("b200", Options())


def test_a_card_with_99_kib_trains_on_flash_attention_2_until_it_is_measured(judge):
    assert "only four of its warps" in judge("rtx4090", Options(training=True))
    assert judge("rtx4090", Options()) is None
    timed = replace(entry(problem("backward", 4, 4096, heads=16, dim=128)), pytorch_us=1.2, triton=installed_triton())
    files.update(CARDS["rtx4090"].device, [timed], print)
    lookup.forget()
    assert judge("rtx4090", Options(training=True)) is None


def test_a_real_flash_attn_keeps_what_only_the_portable_kernels_take(judge):
    decoding = Options(cached=True)
    assert judge("h100", decoding, queries=1, against_pytorch=False) is None
    assert "no fast kernels" in judge("a100", decoding, queries=1, against_pytorch=False)
    assert "no fast kernels" in judge("b200", Options(), against_pytorch=False)


@pytest.mark.parametrize("card", ["h100", "b200"])
def test_a_measurement_decides(judge, card):
    """In training, a loss in the backward pass outweighs the same gain in the forward pass."""
    entries = [
        replace(entry(problem(pass_, 4, 4096, heads=16, dim=128)), pytorch_us=theirs, triton=installed_triton())
        for pass_, theirs in (("forward", 1.2), ("backward", 0.8))
    ]
    files.update(CARDS[card].device, entries, print)
    assert judge(card, Options()) is None
    assert "PyTorch was faster" in judge(card, Options(training=True))


def test_the_verdict_holds_while_a_cache_grows(judge):
    def measured(keys, theirs):
        timed = entry(problem("decode", 4, 1, keys, heads=16, dim=128))
        return replace(timed, pytorch_us=theirs, triton=installed_triton())

    def verdicts(card):
        return {judge(card, Options(), queries=1, length=keys) for keys in (1, 2, 3, 64, 512, 1000, 4096, 9000, 32768)}

    assert len(verdicts("a100")) == 1
    files.update(CARDS["h100"].device, [measured(512, 0.5), measured(4096, 1.5), measured(32768, 0.5)], print)
    assert verdicts("h100") == {None}
    files.update(CARDS["h100"].device, [measured(4096, 0.8)], print)
    lookup.forget()
    (reason,) = verdicts("h100")
    assert "faster by 25% when `tune` timed decode" in reason

"""`import flash_attn`, while the switch is on."""

import cProfile
import importlib.metadata
import importlib.util
import pickle
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import flashtune
from flashtune.hardware import nvml
from flashtune.integrations import switch
from flashtune.integrations.flash_attn import own_files
from flashtune.kernels import ampere, hopper

pytestmark = pytest.mark.skipif(importlib.util.find_spec("flash_attn"), reason="a real flash-attn is installed")
CLOSE = {"atol": 1e-2, "rtol": 1e-2} if torch.cuda.is_available() else {"atol": 1e-4, "rtol": 1e-4}


def test_it_exists_only_while_the_switch_is_on(switched):
    import flash_attn

    assert flash_attn.flash_attn_func is flashtune.flash_attn_func
    assert importlib.metadata.version("flash-attn") == flash_attn.__version__
    assert importlib.metadata.packages_distributions()["flash_attn"] == ["flash_attn"]
    flashtune.disable()
    assert not importlib.util.find_spec("flash_attn") and not importlib.util.find_spec("flash_attn_interface")


def test_enable_as_a_context_goes_back_to_how_it_was():
    def found():
        return [bool(importlib.util.find_spec(name)) for name in ("flash_attn", "flash_attn_interface")]

    with flashtune.enable():
        with flashtune.enable(flash_attn="all"), flashtune.enable():
            assert found() == [True, True]
        with flashtune.enable(flash_attn="none"):
            assert found() == [False, False] and switch.is_on()
        assert found() == [True, False]
        with pytest.raises(ValueError, match="expected 'auto', 'all' or 'none'"):
            flashtune.enable(flash_attn=True)
    assert found() == [False, False] and not switch.is_on()


@pytest.fixture
def load(switched, tmp_path, monkeypatch):
    """Writes modules into a folder on `sys.path`, and imports the first."""

    def write_and_import(folder, **files):
        for name, text in files.items():
            (path := tmp_path / folder / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        monkeypatch.syspath_prepend(tmp_path / folder)
        return importlib.import_module(next(iter(files)).removesuffix("/__init__"))

    yield write_and_import
    for name, module in sys.modules.copy().items():
        if str(vars(module).get("__file__") if hasattr(module, "__dict__") else "").startswith(str(tmp_path)):
            del sys.modules[name]


PROBES = """
import contextlib, importlib.metadata, sys
from importlib.util import find_spec

def by_import():
    with contextlib.suppress(ImportError):
        import flash_attn
        return True

def by_submodule():
    try:
        from flash_attn.bert_padding import pad_input
        return True
    except ImportError:
        pass

def by_metadata():  # as TransformerEngine asks
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("flash-attn")

def answers():
    listed = any(found.name == "flash_attn" for found in importlib.metadata.distributions(name="flash_attn"))
    return {bool(x) for x in (find_spec("flash_attn"), by_import(), by_submodule(), by_metadata(), listed)}
"""


@pytest.mark.parametrize("place", ["site-packages", "with metadata", "on PYTHONPATH"])
@pytest.mark.parametrize("profiled", [False, True])
def test_a_library_finds_nothing_even_after_the_program_has(load, tmp_path, monkeypatch, place, profiled):
    if place == "with metadata":
        (tmp_path / place / "library-1.0.dist-info").mkdir(parents=True)
    if place == "on PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / place))
    library = load(place, library=PROBES)
    assert library.answers() == {False}
    with cProfile.Profile() if profiled else nullcontext():
        import flash_attn.layers.rotary

        assert library.answers() == {False}
    assert importlib.import_module("flash_attn") is flash_attn
    assert type(pickle.loads(pickle.dumps(flash_attn.layers.rotary.RotaryEmbedding(8)))).__name__ == "RotaryEmbedding"
    flashtune.enable(flash_attn="all")
    assert library.answers() == {True}


@pytest.mark.parametrize(
    ("other_file", "answer"),
    [
        ("def later():\n from flash_attn.layers.rotary import apply_rotary_emb", True),
        ("try:\n from flash_attn.ops.rms_norm import rms_norm\nexcept ImportError:\n pass", True),
        ("try:\n import flash_attn_interface\n 1 / 0\nexcept ModuleNotFoundError:\n pass", True),  # as Wan 2.1 asks
        ("def later():\n from flash_attn.ops.rms_norm import rms_norm", False),
        ("def later():\n from flash_attn.flash_attn_interface import flash_attn_unpadded_func", False),
        ("def later():\n import flash_attn.flash_attn_interface as f\n f.flash_attn_gpu", False),
        ("def later():\n importlib.import_module('flash_attn.losses')", False),
        ("def later():\n import flash_attn_2_cuda", False),
    ],
)
def test_the_programs_probes_find_it_unless_the_program_needs_more(load, other_file, answer):
    files = {"model/__init__": f"from . import layers\n{PROBES}", "model/layers": other_file}
    assert load("program", **files).answers() == {answer}
    assert load("program", plain="import model, flash_attn").flash_attn.__version__ == "2.8.3"


@pytest.mark.parametrize("capabilities", [[75], [100], [90, 75], [80], [89], [90], [120]])
def test_probes_find_it_only_on_cards_with_fast_kernels(load, monkeypatch, capabilities):
    monkeypatch.setattr(nvml, "capabilities", lambda: capabilities)
    monkeypatch.setattr(own_files, "cards_are_fast", own_files.cards_are_fast.__wrapped__)
    cards = [SimpleNamespace(capability=capability) for capability in capabilities]
    assert load("program", model=PROBES).answers() == {all(ampere.supports(c) or hopper.supports(c) for c in cards)}
    assert load("program", plain="from flash_attn import flash_attn_func").flash_attn_func is flashtune.flash_attn_func


REAL = """
flash_attn_func = other = lambda q, k, v, return_attn_probs=False, newer_argument=0: "real"
flash_attn_kvpacked_func = lambda q, kv: "the output and the LSE, as an early FlashAttention-3 gives them"
"""


def test_a_real_one_keeps_all_but_its_attention(switched, load):
    files = {"flash_attn/__init__": "from .flash_attn_interface import *"}
    files["flash_attn/flash_attn_interface"] = REAL
    real, x = load("site-packages", **files), torch.randn(1, 8, 2, 16, **switched)
    assert_close(real.flash_attn_func(x, x, x), flashtune.flash_attn_func(x, x, x))
    assert real.other(x, x, x) == real.flash_attn_func(x, x, x, newer_argument=1) == "real"
    assert isinstance(real.flash_attn_kvpacked_func(x, torch.stack([x, x], 2)), str)
    flashtune.enable(flash_attn="none")
    assert real.flash_attn_func is real.other


@pytest.mark.parametrize("path", ["kernels", "plain PyTorch"])
@pytest.mark.parametrize("packed", [False, True])
def test_the_low_level_passes_work_on_a_part_of_the_keys(switched, monkeypatch, packed, path):
    """As a ring does: the backward pass gets the output and the LSE of all keys."""
    from flash_attn import flash_attn_interface as interface

    switched["dtype"] = torch.float16
    if path != "kernels":
        switched["device"] = "cpu"
        monkeypatch.setattr("flashtune.runtime.passes.uses_kernels", lambda q: False)
    q, k, v, d_out = (torch.randn(1, 24, 2, 16, **switched) for _ in range(4))
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    wanted = torch.autograd.grad(flashtune.flash_attn_func(*leaves), leaves, d_out)
    settings, backward = (0.0, None, False, -1, -1, 0.0, None, False), interface._flash_attn_backward
    out, lse, _, _ = interface._flash_attn_forward(q, k, v, *settings)
    d_q, d_k, d_v = torch.empty(2, *q.shape, **switched), torch.empty_like(k), torch.empty_like(v)
    for part, keys in enumerate((slice(0, 12), slice(12, 24))):
        given = d_out, q, k[:, keys], v[:, keys], out, lse, d_q[part], d_k[:, keys], d_v[:, keys]
        if packed:
            offsets = (torch.tensor([0, n], dtype=torch.int32, device=q.device) for n in (24, 12))
            given, backward = (*(x[0] for x in given), *offsets, 24, 12), interface._flash_attn_varlen_backward
        backward(*given, *settings)
    assert_close((d_q.sum(0), d_k, d_v), wanted, atol=1e-2, rtol=1e-2)
    with pytest.raises(ValueError, match="softmax_lse is"):
        backward(*given[:5], lse.mT, *given[6:], *settings)
    with pytest.raises(RuntimeError, match="only fp16 and bf16"):
        backward(*(x.float() for x in given[:9]), *given[9:], *settings)


@pytest.fixture
def version_3(switched):
    flashtune.enable(flash_attn="all")
    return importlib.import_module("flash_attn_interface")


def test_version_3(switched, version_3):
    qkv = torch.randn(2, 10, 3, 2, 16, **switched)
    (q, k, v), wanted = qkv.unbind(2), flashtune.flash_attn_qkvpacked_func(qkv, 0.0, 0.5, True, return_lse=True)
    assert_close(version_3.flash_attn_func(q, k, v, 0.5, True, num_splits=4, return_attn_probs=True), wanted)
    assert_close(version_3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), 0.5, True, num_heads_q=2), wanted[0])
    offsets, options = (
        torch.tensor([0, 10, 20], dtype=torch.int32, device=q.device),
        {"softmax_scale": 0.5, "causal": True},
    )
    out = version_3.flash_attn_varlen_func(*qkv.flatten(0, 1).unbind(1), offsets, offsets, 10, 10, **options)
    assert_close(out, wanted[0].flatten(0, 1), **CLOSE)
    pages = torch.tensor([[1], [0]], dtype=torch.int32, device=q.device)
    assert_close(
        version_3.flash_attn_with_kvcache(q, k.flip(0), v.flip(0), page_table=pages, **options), wanted[0], **CLOSE
    )
    step = {"cu_seqlens_q": offsets, "max_seqlen_q": 10, "cache_seqlens": offsets.diff(), "page_table": pages}
    out = version_3.flash_attn_with_kvcache(q.flatten(0, 1), k.flip(0), v.flip(0), **step, **options)
    assert_close(out, wanted[0].flatten(0, 1), **CLOSE)
    parts = [version_3.flash_attn_func(q, k[:, n::2], v[:, n::2], return_attn_probs=True) for n in (0, 1)]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    out, lse = version_3.flash_attn_combine(outs.float(), lses.mT, out_dtype=q.dtype)
    assert_close((out, lse.mT), version_3.flash_attn_func(q, k, v, return_attn_probs=True), **CLOSE)


def one_sequence(q, k, v, qv, chunk, causal):
    """In fp32, from FlashAttention-3's definitions."""
    q, k, v = q.float(), *(x.float().expand(-1, q.shape[1], -1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) + (0 if qv is None else torch.einsum("qhd,khd->hqk", qv.float(), v))
    keys, rows = torch.arange(len(k)), torch.arange(len(k) - len(q), len(k))[:, None]
    seen = ((keys <= rows) | (not causal)) & (keys // chunk == rows // chunk if chunk else True)
    seen = seen.to(q.device)
    return torch.einsum("hqk,khd->qhd", (scores * 0.25).masked_fill(~seen, -1e9).softmax(-1) * seen, v)


@contextmanager
def no_synchronisation():
    set_mode = torch.cuda.set_sync_debug_mode if torch.cuda.is_available() else id
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


@pytest.mark.parametrize(("chunk", "causal", "has_qv"), [(0, False, False), (4, True, False), (3, False, True)])
def test_version_3_with_unused_rows_and_chunks(switched, version_3, cpu_path, chunk, causal, has_qv):
    leaves = q, k, v = [
        torch.randn(n, heads, 16, **switched).requires_grad_() for n, heads in [(20, 2), *[(24, 1)] * 2]
    ]
    qv = torch.randn_like(q) if has_qv else None
    q_starts, k_starts, q_used, k_used = lists = [0, 7, 15, 20], [0, 13, 18, 24], [6, 8, 2], [11, 5, 0]
    offsets, k_offsets, *used = (torch.tensor(x, dtype=torch.int32, device=q.device) for x in lists)
    with no_synchronisation():
        out = version_3.flash_attn_varlen_func(
            q, k, v, offsets, k_offsets, 8, 13, *used, 0.25, causal, qv, attention_chunk=chunk
        )
    wanted, d_out = torch.zeros_like(out), torch.randn_like(out)
    for n in range(3):
        rows, keys = slice(q_starts[n], q_starts[n] + q_used[n]), slice(k_starts[n], k_starts[n] + k_used[n])
        wanted[rows] = one_sequence(q[rows], k[keys], v[keys], qv[rows] if has_qv else None, chunk, causal)
    assert_close(*([x, *torch.autograd.grad(x, leaves, d_out)] for x in (out, wanted)), **CLOSE)


@pytest.mark.parametrize(("paged", "chunk", "pads"), [(True, 0, None), (True, 5, [1, 0]), (False, 0, [2, 3])])
def test_version_3_appends_packed_tokens(switched, version_3, cpu_path, paged, chunk, pads):
    from flash_attn.layers.rotary import apply_rotary_emb

    def integers(values):
        return values and torch.tensor(values, dtype=torch.int32, device=switched["device"])

    q, (k, v), (cos, sin) = (torch.randn(shape, **switched) for shape in ((8, 2, 16), (2, 8, 1, 16), (2, 16, 4)))
    cache = torch.randn(2, 3, 16, 1, 16, **switched)
    wanted_cache, wanted = cache.clone(), torch.zeros_like(q)
    starts, lengths, entries, turns = [0, 5, 7], [9, 3], [2, 0], [4, 1]  # The last token belongs to no sequence.
    for n, entry in enumerate(entries):
        rows, end = slice(*starts[n : n + 2]), lengths[n] + starts[n + 1] - starts[n]
        new_q, new_k = (apply_rotary_emb(x[None, rows], cos, sin, True, False, turns[n])[0] for x in (q, k))
        wanted_cache[:, entry, lengths[n] : end] = torch.stack([new_k, v[rows]])
        wanted[rows] = one_sequence(new_q, *wanted_cache[:, entry, pads[n] if pads else 0 : end], None, chunk, True)
    given = {"cache_seqlens": lengths, "cache_batch_idx": entries, "cache_leftpad": pads, "rotary_seqlens": turns}
    given |= {"cu_seqlens_q": starts, "cu_seqlens_k_new": starts}
    given["page_table"] = torch.arange(12).view(3, 4).tolist() if paged else None
    given = {name: integers(values) for name, values in given.items()}
    with no_synchronisation():
        given["scheduler_metadata"] = version_3.get_scheduler_metadata(2, 5, 16, 2, 1, 16, given["cache_seqlens"])
        pages = cache.view(2, 12, 4, 1, 16) if paged else cache
        out = version_3.flash_attn_with_kvcache(
            q, *pages, k, v, None, cos, sin, **given, max_seqlen_q=5, causal=True, attention_chunk=chunk
        )
    assert_close(out, wanted, **CLOSE)
    assert torch.equal(cache, wanted_cache)


def test_padding(switched):
    from flash_attn.bert_padding import pad_input, unpad_input, unpad_input_for_concatenated_sequences

    x, mask = torch.randn(2, 4, 3), torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]])
    tokens, indices, offsets, longest, used = unpad_input(x, mask)
    assert (indices.tolist(), offsets.tolist(), longest, used.tolist()) == ([1, 2, 4, 5, 6], [0, 2, 5], 3, [2, 3])
    assert offsets.dtype == torch.int32 and torch.equal(pad_input(tokens, indices, 2, 4), x * mask[..., None])
    _, indices, offsets, longest = unpad_input_for_concatenated_sequences(x, torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]]))
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def turned(x, first_position, interleaved):
    """The first 8 columns, as complex numbers."""
    angles = (torch.arange(x.shape[-3]) + first_position)[:, None, None] * 100.0 ** (-torch.arange(4) / 4)
    real, imaginary = ([0, 2, 4, 6], [1, 3, 5, 7]) if interleaved else ([0, 1, 2, 3], [4, 5, 6, 7])
    product, result = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * angles), x.clone()
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary(switched, interleaved):
    from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb, rotate_half

    layer, qkv = RotaryEmbedding(8, 100.0, interleaved), torch.randn(2, 5, 3, 2, 12, requires_grad=True)
    wanted = torch.stack([turned(qkv[:, :, n], 3, interleaved) for n in (0, 1)] + [qkv[:, :, 2]], 2)
    found, incoming = layer(qkv.clone(), seqlen_offset=3), torch.randn_like(qkv)
    assert_close(*([x, *torch.autograd.grad(x, qkv, incoming)] for x in (found, wanted)))
    x = qkv.detach().clone()
    layer(x[:, :, 0], x[:, :, 1:], torch.tensor([3, 3]))
    assert_close(x, wanted)
    x, tables = qkv.detach()[:, :, 0], (layer._cos_cached, layer._sin_cached)
    found = apply_rotary_emb(
        x.flatten(0, 1), *tables, interleaved, False, torch.tensor([0, 2]), torch.tensor([0, 5, 10])
    )
    assert_close(found, torch.cat([turned(x[0], 0, interleaved), turned(x[1], 2, interleaved)]))
    assert rotate_half(torch.arange(4.0), interleaved).tolist() == ([-1, 0, -3, 2] if interleaved else [-2, -3, 0, 1])

"""Under the switch, a model that asks for "sdpa" runs with no dense mask, and its program sees no difference."""

import contextlib
import copy
import io
import sys
from functools import partial

import pytest
import torch
from support import python
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

transformers = pytest.importorskip("transformers")

from hf_models import DEVICE, SMALL, TINY, gap, padded_batch, record_calls  # noqa: E402
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM  # noqa: E402

import flashtune  # noqa: E402
from flashtune.integrations.switch.deferred import Source  # noqa: E402
from flashtune.runtime.describe import mask_kind  # noqa: E402

DTYPE, TOLERANCE = (torch.float16, 2e-2) if DEVICE == "cuda" else (torch.float32, 1e-4)
KINDS = TINY | {
    "llama": {"head_dim": 64},
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "num_key_value_heads": 2},
    "t5": {"d_kv": 64, "d_ff": 32, "dropout_rate": 0.0, "num_decoder_layers": 1},
}
POSITIONS = torch.tensor([[*range(9), *range(11)], [*range(20)]], device=DEVICE)
BATCHES = {
    "left": padded_batch(left=True),
    "right": padded_batch(left=False),
    "packed": {"input_ids": padded_batch(False)["input_ids"], "position_ids": POSITIONS, "use_cache": False},
}
host = pytest.mark.host
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")


@pytest.fixture
def calls(switched, monkeypatch):
    return record_calls(monkeypatch)


@pytest.fixture
def built(monkeypatch):
    """The masks that were built."""
    seen, read = [], Source.read
    monkeypatch.setattr(Source, "read", lambda source: (seen.append(source), read(source))[1])
    return seen


def model_of(kind, auto=AutoModel, **fields):
    torch.manual_seed(0)
    fields = {name: value for name, value in SMALL.items() if kind != "t5" or "head" not in name} | KINDS[kind] | fields
    return auto.from_config(AutoConfig.for_model(kind, **fields), dtype=DTYPE).to(DEVICE)


def step(model, inputs):
    """The outputs, also at the padding, and the gradients."""
    torch.manual_seed(1)
    model.zero_grad()
    if model.config.is_encoder_decoder:
        inputs = inputs | {"decoder_input_ids": inputs["input_ids"][:, :7]}
    out = model(**inputs)[0].float()
    out.sin().sum().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).float(), out.detach()


def assert_close(found, expected):
    assert max(map(gap, found, expected)) < TOLERANCE


def assert_same_without_the_switch(run):
    found = run()
    flashtune.disable()
    assert_close(found, run())


def masks_of(calls):
    return {"packed" if "cu_seqlens_q" in tensors else mask_kind(tensors.get("attn_mask")) for tensors, _ in calls}


@pytest.mark.parametrize(
    ("kind", "batch", "masks"),
    [
        ("llama", "right", {"keys"}),
        ("llama", "packed", {"packed"}),
        pytest.param("llama", "left", {"keys"}, marks=host),
        pytest.param("bert", "right", {"keys"}, marks=host),
        pytest.param("mistral", "left", {"keys"}, marks=host),
        pytest.param("qwen2", "packed", {"packed"}, marks=host),
    ],
)
def test_no_mask_is_dense_and_no_head_is_repeated(calls, built, kind, batch, masks):
    model = model_of(kind)
    config = model.config.to_json_string(use_diff=False)
    assert_same_without_the_switch(partial(step, model, BATCHES[batch]))
    assert len(calls) == 2 and masks_of(calls) == masks and not built
    assert all(tensors["k"].shape[-2] == model.config.num_key_value_heads for tensors, _ in calls)
    assert model.config._attn_implementation == "sdpa" and model.config.to_json_string(use_diff=False) == config


def test_t5s_bias_is_fused(calls, built):
    assert_same_without_the_switch(partial(step, model_of("t5", num_heads=2), BATCHES["right"]))
    assert len(calls) == 4 and all(tensors["attn_mask"].stride(-1) == 1 for tensors, _ in calls) and not built
    assert [options.causal for _, options in calls] == [False, False, True, False]


@host
def test_under_a_bias_a_query_that_sees_no_key_averages_them_all(calls):
    model, inputs = model_of("t5", num_heads=2), copy.deepcopy(BATCHES["left"])
    inputs["attention_mask"][0] = 0
    inputs["decoder_attention_mask"] = inputs["attention_mask"][:, :7]
    assert_same_without_the_switch(lambda: step(model, inputs)[1:])


@host
def test_t5_keeps_its_second_derivative(calls):
    model = model_of("t5", num_heads=2).encoder

    def penalty():
        weight = model.block[0].layer[0].SelfAttention.q.weight
        (first,) = torch.autograd.grad(model(**BATCHES["right"])[0].sin().sum(), weight, create_graph=True)
        return torch.autograd.grad(first.square().sum(), weight)

    assert_same_without_the_switch(penalty)


@host
@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(calls, built, kind, cache):
    model, options = model_of(kind, AutoModelForCausalLM), {"return_dict_in_generate": True, "output_logits": True}
    options |= {"max_new_tokens": 3, "cache_implementation": cache, "disable_compile": True}
    assert_same_without_the_switch(lambda: model.generate(**padded_batch(left=True, length=6), **options).logits)
    assert len(calls) == 6 and masks_of(calls) == {"keys"} and not built
    assert all(1 in tensors["k"].shape[1:3] for tensors, _ in calls)


def given_masks(model, use):
    """`use` gets the mask before each layer."""
    for layer in model.layers:
        layer.register_forward_pre_hook(lambda _, __, kwargs: use(kwargs["attention_mask"]) and None, with_kwargs=True)


def saved_and_loaded(mask):
    torch.save(mask, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@host
@pytest.mark.parametrize("batch", BATCHES)
def test_code_that_reads_the_mask_gets_transformers_own(calls, batch):
    scripted = torch.jit.CompilationUnit("def f(x):\n return ~x\n").f
    uses = scripted, copy.deepcopy, saved_and_loaded, lambda x: torch.tensor(x.tolist()), lambda x: x.to(torch.int8)
    model, seen = model_of("mistral"), []
    given_masks(model, lambda mask: seen.extend([use(mask).cpu() for use in uses]) or isinstance(mask, torch.Tensor))
    assert_same_without_the_switch(partial(step, model, BATCHES[batch]))
    torch.testing.assert_close(seen[: len(seen) // 2], seen[len(seen) // 2 :])


@host
def test_no_padding_still_gives_no_mask(calls):
    model, seen = model_of("llama"), []
    given_masks(model, seen.append)
    model(BATCHES["left"]["input_ids"], torch.ones(2, 20, device=DEVICE))
    assert seen == [None, None] and masks_of(calls) == {"none"}


@host
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_attention_follows_a_mask_that_was_written_into(calls, mode):
    model = model_of("llama")
    model.layers[1] = model.layers[0]

    def hide(_, __, kwargs, out):
        kwargs["attention_mask"][..., 9] = False

    model.layers[0].register_forward_hook(hide, with_kwargs=True)
    assert_same_without_the_switch(mode()(lambda: model(**BATCHES["right"], use_cache=False)[:1]))
    assert masks_of(calls[:1]) == {"keys"} and masks_of(calls[1:]) == {"dense"}


def saving_attention(_, operator, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if "scaled_dot" in str(operator) else CheckpointPolicy.PREFER_RECOMPUTE


def copying_saved_tensors():
    return torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved)


@host
@pytest.mark.parametrize(
    ("kind", "batch", "options", "context"),
    [
        ("llama", "packed", {"use_reentrant": True}, contextlib.nullcontext),
        ("bert", "right", {"use_reentrant": True}, contextlib.nullcontext),
        ("bert", "right", {"use_reentrant": False}, contextlib.nullcontext),
        ("llama", "left", {"use_reentrant": False}, copying_saved_tensors),
    ],
)
def test_checkpoints_repeat_the_dropout(calls, kind, batch, options, context):
    model = model_of(kind, attention_dropout=0.3, attention_probs_dropout_prob=0.3).train()
    if kind == "llama":
        model.layers[1].register_forward_hook(read_the_mask, with_kwargs=True)
    expected = step(model, BATCHES[batch])
    model.gradient_checkpointing_enable(options)
    with context():
        assert_close(step(model, BATCHES[batch]), expected)
    assert len(calls) == 6 and "dense" not in masks_of(calls)


def read_the_mask(_, __, kwargs, out):
    kwargs["attention_mask"].sum()


@host
def test_a_checkpoint_may_copy_the_mask(calls):
    model = model_of("bert").train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with copying_saved_tensors():
        assert_same_without_the_switch(partial(step, model, BATCHES["right"]))


@host
def test_selective_checkpointing_saves_attention(calls):
    model, contexts = model_of("llama").train(), partial(create_selective_checkpoint_contexts, saving_attention)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert_same_without_the_switch(partial(step, model, BATCHES["right"]))
    assert len(calls) == 2 and masks_of(calls) == {"keys"}


@host
@pytest.mark.parametrize("part", ["model", "layer"])
def test_compiling(calls, part):
    model, graphs = model_of("llama", num_hidden_layers=1), []
    backend = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    (model if part == "model" else model.layers[0]).compile(**backend)
    inputs = BATCHES["left"] | {"use_cache": False}
    step(model, inputs)
    found = step(model, inputs)
    assert len(graphs) == 1
    flashtune.disable()
    assert_close(found, step(model_of("llama", num_hidden_layers=1), inputs))


@host
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_compiling_between_a_checkpoints_two_runs(calls, kind):
    model = model_of(kind).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.register_forward_hook(lambda *_: torch.compile(lambda x: x.sum() is None or None, backend="eager")(POSITIONS))
    assert_same_without_the_switch(partial(step, model, BATCHES["right"]))
    assert len(calls) == 4 and masks_of(calls) == {"keys"}


@host
def test_an_exported_model_is_pytorchs(calls):
    exported = torch.export.export(model_of("llama", num_hidden_layers=1), (), BATCHES["left"] | {"use_cache": False})
    assert "scaled_dot_product_attention" in str(exported.graph) and "flashtune" not in str(exported.graph)


class Watching(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


@host
@pytest.mark.parametrize("where", ["a CPU", "the math back end", "a mode", "another SDPA", "off"])
def test_masks_are_plain_where_calls_may_go_elsewhere(calls, monkeypatch, where):
    contexts = {"the math back end": torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)}
    model, seen = model_of("llama"), []
    if where == "a CPU":
        monkeypatch.setattr("flashtune.integrations.switch.verdict.INTERPRETED", False)
    elif where == "another SDPA":
        sdpa = torch.nn.functional.scaled_dot_product_attention
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", partial(sdpa))
    elif where == "off":
        flashtune.disable()
    given_masks(model, seen.append)
    with Watching() if where == "a mode" else contexts.get(where, contextlib.nullcontext()):
        model(**BATCHES["left"])
    assert {*map(type, seen)} == {torch.Tensor} and "keys" not in masks_of(calls)


@host
def test_softcap_means_what_it_does_without_the_switch(calls):
    model, inputs = model_of("llama"), BATCHES["left"] | {"softcap": 0.5}
    try:
        found = step(model, inputs)
    except ValueError:
        found = None
    flashtune.disable()
    with pytest.raises(ValueError, match="softcap") if found is None else contextlib.nullcontext():
        assert_close(step(model, inputs), found)


@host
def test_the_programs_own_sdpa_stays(monkeypatch):
    table = transformers.AttentionInterface._global_mapping
    before = table["sdpa"], vars(transformers.PreTrainedModel).copy()
    with flashtune.enable():
        assert table["sdpa"] is not before[0]
    assert (table["sdpa"], vars(transformers.PreTrainedModel)) == before
    monkeypatch.setitem(table, "sdpa", print)
    with flashtune.enable():
        assert table["sdpa"] is print


FROM_A_FILE = """
import sys, torch, transformers
config = transformers.AutoConfig.from_pretrained(sys.argv[1])
model = transformers.AutoModel.from_config(config)
model(torch.ones(1, 4, dtype=torch.long))
"""


@host
def test_a_config_file_may_name_ftune(tmp_path):
    text = AutoConfig.for_model("llama", **SMALL).to_json_string()
    (tmp_path / "config.json").write_text(text.replace("{", '{"attn_implementation": "ftune",', 1))
    done = python("-m", "flashtune", "run", "--", sys.executable, "-c", FROM_A_FILE, tmp_path)
    assert "flashtune ran 2 attention calls, and passed on 0" in done.stderr, done.stderr

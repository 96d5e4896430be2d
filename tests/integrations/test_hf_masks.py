"""The mask object moves between devices, and is a real mask to any model that treats it as one."""

import importlib

import pytest
import torch

transformers = pytest.importorskip("transformers")

from hf_models import DEVICE, assert_same_step, gap, padded_batch, record_calls, tiny_pair  # noqa: E402
from hf_sweep import logits, pair  # noqa: E402
from transformers import masking_utils as masks  # noqa: E402

from flashtune.hf import enable  # noqa: E402
from flashtune.integrations.transformers.masks import make_mask  # noqa: E402

calls = pytest.fixture(record_calls, name="calls")

PADDING = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]]).bool()
DOCUMENTS = masks.packed_sequence_mask_function(torch.tensor([[0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 1, 2]]))
IMAGE = torch.tensor([[0, 1, 1, 1, 0, 0], [0, 0, 0, 1, 1, 0]]).bool()
WINDOW = {"mask_function": masks.sliding_window_causal_mask_function(3), "local_size": 3}
BIDIRECTIONAL = {"mask_function": masks.bidirectional_mask_function, "allow_is_bidirectional_skip": False}
PATTERNS = {
    "causal": {},
    "padded": {"attention_mask": PADDING},
    "window": WINDOW | {"attention_mask": PADDING},
    "window over a cache": WINDOW | {"q_length": 2, "q_offset": 7, "kv_offset": 3},
    "bidirectional": BIDIRECTIONAL | {"attention_mask": PADDING, "q_length": 4},
    "both sides": BIDIRECTIONAL
    | {"mask_function": masks.sliding_window_bidirectional_mask_function(2), "local_size": 2},
    "packed": {"mask_function": masks.and_masks(masks.causal_mask_function, DOCUMENTS)},
    "static prefill": {"kv_length": 9, "q_offset": torch.tensor(1)},
    "static decoding": {"q_length": 1, "q_offset": torch.tensor(3), "attention_mask": PADDING},
    "unknown": {"mask_function": lambda batch, head, query, key: (query + key) % 2 == 0},
    "image tokens": {
        "mask_function": masks.or_masks(masks.causal_mask_function, lambda b, h, q, k: IMAGE[b, q] & IMAGE[b, k]),
        "attention_mask": PADDING,
    },
    "untraceable": {"mask_function": lambda batch, head, query, key: (query - key).float().lgamma() < 1},
}


def both(name):
    arguments = {"batch_size": 2, "q_length": 6, "kv_length": 6, "dtype": torch.bfloat16} | PATTERNS[name]
    return make_mask(**arguments), masks.eager_mask(**arguments)


def tensors_of(pattern):
    return [value for value in torch.utils._pytree.tree_leaves(vars(pattern)) if isinstance(value, torch.Tensor)]


@pytest.mark.parametrize("name", PATTERNS)
def test_a_slice_is_that_of_the_eager_mask(name):
    for index in (..., 1, (slice(None), slice(None), slice(-2, None), slice(None)), (..., slice(4))):
        ours, eager = both(name)
        assert ours[index].shape == eager[index].shape and torch.equal(ours[index], eager[index])


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: torch.where(condition=mask == 0, input=mask, other=1.0),
        lambda mask: torch.nn.functional.pad(mask, (0, 2)),
        lambda mask: torch.ones(6) + mask,
        lambda mask: 1 - mask / 2 + mask * 0,
        lambda mask: ~(mask < 0) & mask.bool().logical_not(),
        lambda mask: mask.expand(-1, 3, -1, -1).amax(-1),
        lambda mask: mask.to(torch.float32),
        lambda mask: torch.stack(list(mask)),
        lambda mask: torch.full((len(mask), mask.size(-1), mask.dim()), 1, dtype=mask.dtype, device=mask.device),
    ],
)
def test_other_uses_give_what_the_eager_mask_gives(use):
    torch.testing.assert_close(*map(use, both("window")), rtol=0, atol=0)


@pytest.mark.parametrize("name", PATTERNS)
def test_the_mask_moves_whole_and_stays_compact(name):
    pattern, _ = both(name)
    moved = pattern.to("meta", non_blocking=False)  # as accelerate's hooks do
    assert moved.device.type == "meta" and [(t.shape, t.is_meta) for t in tensors_of(moved)] == [
        (t.shape, True) for t in tensors_of(pattern)
    ]
    assert pattern.to("cpu") is pattern and not any(tensor.is_meta for tensor in tensors_of(pattern))


@pytest.mark.parametrize("name", ["unknown", "image tokens", "untraceable"])
def test_a_models_own_mask_function_needs_no_dense_mask(calls, name):
    (pattern, eager), q = both(name), torch.randn(2, 2, 6, 8, device=DEVICE)
    out, _ = transformers.AttentionInterface()["ftune"](None, q, q, q, pattern)
    visible = eager.to(DEVICE) == 0
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, visible) * visible.any(-1, keepdim=True)
    assert gap(out, expected.transpose(1, 2)) < 1e-4
    assert ("attn_mask" in calls[0][0], bool(calls[0][1].mask_mod)) == (name == "untraceable", name != "untraceable")


def test_a_mask_that_stayed_behind_follows_the_queries():
    q = torch.empty(2, 2, 6, 8, device="meta")
    out, _ = transformers.AttentionInterface()["ftune"](None, q, q, q, both("padded")[0])
    assert out.is_meta and out.shape == (2, 6, 2, 8)


@pytest.mark.gpu
@pytest.mark.parametrize("hooks", [True, False])
def test_a_model_split_over_devices(calls, hooks):
    eager, ours = tiny_pair("mistral")
    layer = ours.model.layers[1].cpu()
    if hooks:
        accelerate = pytest.importorskip("accelerate.hooks")
        accelerate.add_hook_to_module(layer, accelerate.AlignDevicesHook("cpu", io_same_device=True))
    else:  # by hand, and so only the tensors
        move = torch.utils._pytree.tree_map_only
        layer.register_forward_pre_hook(
            lambda _, *inputs: move(torch.Tensor, torch.Tensor.cpu, inputs), with_kwargs=True
        )
        layer.register_forward_hook(lambda _, inputs, out: out.cuda())
    with torch.no_grad():
        assert gap(logits(ours, "left"), logits(eager, "left")) < 1e-4
    assert [tensors["attn_mask"].device.type for tensors, _ in calls] == ["cuda", "cpu"]


def hide_key_3(mask):
    mask[..., 4:, 3] = torch.finfo(mask.dtype).min


@pytest.mark.parametrize("change", [hide_key_3, lambda mask: mask[:, :, 4:].select(3, 3).fill_(-1e9)])
def test_what_a_model_writes_into_the_mask_counts(calls, change):
    def write(layer, args, kwargs):
        change(kwargs["attention_mask"])

    models = tiny_pair("llama")
    for model in models:
        model.model.layers[0].register_forward_pre_hook(write, with_kwargs=True)
    assert_same_step(*models, padded_batch(left=False))


def test_a_layer_that_asks_whether_the_mask_is_a_tensor(calls):
    class Halves(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
        def forward(self, states, attention_mask=None, **more):
            if isinstance(attention_mask, torch.Tensor):
                attention_mask = attention_mask - torch.arange(20, device=DEVICE) % 2
            return super().forward(states, attention_mask=attention_mask, **more)

    models = tiny_pair("llama")
    for model in models:
        model.model.layers[1].__class__ = Halves
    assert_same_step(models[0], enable(models[1]), padded_batch(left=False))
    assert [tensors["attn_mask"].shape[2] for tensors, _ in calls] == [1, 20]


def test_shared_kv_layers_need_no_dense_mask(calls):
    eager, ours = pair("causal:gemma4_text")
    inputs = padded_batch(left=True) | {"logits_to_keep": 3}
    with torch.no_grad():
        assert gap(ours(**inputs).logits, eager(**inputs).logits) < 1e-4
    assert [tensors["attn_mask"].shape[2] for tensors, _ in calls] == [1] * 4


@pytest.mark.parametrize("architecture", ["causal:doge", "seq2seq:t5gemma2", "causal:recurrent_gemma"])
def test_such_models_compile_whole(calls, architecture):
    eager, ours = pair(architecture)
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="eager")
    with torch.no_grad():
        assert gap(logits(ours, "left"), logits(eager, "left")) < 1e-4


def test_padding_that_reaches_real_tokens_has_the_gradients_of_eager(calls, monkeypatch):
    modeling = transformers.models.recurrent_gemma.modeling_recurrent_gemma
    eager_attention = modeling.eager_attention_forward

    def attention(module, query, key, value, mask, **more):
        """Rounding erases the scores of a row that sees no key, yet autograd would give them a gradient."""
        return eager_attention(module, query * (mask == 0).any(-1, keepdim=True), key, value, mask, **more)

    monkeypatch.setattr(modeling, "eager_attention_forward", attention)
    assert_same_step(*pair("causal:recurrent_gemma"), padded_batch(left=True))


@torch.no_grad()
def test_a_layer_with_no_mask_and_no_causal_flag_sees_every_key(calls):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    modeling = importlib.import_module("transformers.models.mllama.modeling_mllama")
    layer = modeling.MllamaTextCrossAttention(modeling.MllamaTextConfig(**sizes), layer_idx=0).to(DEVICE).eval()
    text, image = torch.randn(2, 5, 32, device=DEVICE), torch.randn(2, 9, 32, device=DEVICE)
    results = []
    for name in ("ftune", "eager"):
        layer.config._attn_implementation = name
        results.append(layer(text, cross_attention_states=image)[0])
    assert gap(*results) < 1e-4 and len(calls) == 1

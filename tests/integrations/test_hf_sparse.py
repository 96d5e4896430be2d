"""Tiny models that pick their keys with an indexer match eager attention, and hold nothing of queries by keys."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

transformers = pytest.importorskip("transformers")
if not hasattr(transformers.masking_utils, "create_compression_mask"):
    pytest.skip("needs the sparse models of a later transformers", allow_module_level=True)

from hf_models import DEVICE, assert_same_generation, assert_same_step, gap, padded_batch, record_calls  # noqa: E402
from hf_sweep import KINDS, small_fields  # noqa: E402

import flashtune  # noqa: E402
from flashtune.hf import enable  # noqa: E402

calls = pytest.fixture(record_calls, name="calls")

RATES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}
BLOCKS = {"index_block_size": 3, "index_topk_blocks": 3, "index_local_blocks": 2}
FIVE = {
    "deepseek_v32": {},
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 2},
    "deepseek_v4": {"index_topk": 2, "compress_rates": RATES},
    "qwen4_text": {},
    "minimax_m3_vl_text": BLOCKS | {"layer_types": ["indexed_attention", "full_attention"] * 2},
}
KIN = {"mistral_large4_text": {}, "qwen4_exp_text": {}, "qwen4_moe_text": {}}


@torch.no_grad()
def eager_model(name, **more):
    torch.manual_seed(0)
    fields = small_fields(transformers.AutoConfig.for_model(name)) | (FIVE | KIN)[name] | more
    options = {"dtype": torch.float32, "experts_implementation": "eager", "attn_implementation": "eager"}
    config = transformers.AutoConfig.for_model(name, **fields)
    if name == "mistral_large4_text":  # It has no language model but the one that also sees images.
        whole = small_fields(transformers.AutoConfig.for_model("mistral_large4")) | {"text_config": config}
        config = transformers.AutoConfig.for_model("mistral_large4", **whole)
    is_causal = type(config) in KINDS["causal"][0]._model_mapping
    model = (KINDS["causal"][0] if is_causal else transformers.AutoModelForImageTextToText).from_config(
        config, **options
    )
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model.to(DEVICE).eval()


def ran(calls):
    """Whether top-k attention did, and whether the indexer did."""
    kinds = {options.topk.picks > 0 for _, options in calls if options.topk}
    return False in kinds, True in kinds


def indexing_layer(model):
    layers = (module for module in model.modules() if hasattr(module, "scaling"))
    return next(one for one in layers if any(getattr(part, "indexer", None) for part in (one, *one.children())))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = (
            one.untyped_storage().nbytes() // one.element_size() for one in tree_leaves(result) if torch.is_tensor(one)
        )
        self.elements = max(self.elements, *sizes, 0)
        return result


@pytest.mark.parametrize("name", FIVE | KIN)
def test_training_and_generation_match_eager_attention(name, calls):
    eager = eager_model(name)
    ours = enable(copy.deepcopy(eager))
    for left in (False, True):
        assert_same_step(eager, ours, padded_batch(left, 25))
        assert ran(calls) == (True, True)
    if name in FIVE:
        calls.clear()
        assert_same_generation(eager, ours, padded_batch(left=True, length=13), 3, ["dynamic", "static"])
        assert ran(calls) == (True, True)


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", "minimax_m3_vl_text"])
def test_packed_documents_holes_and_checkpoints_match(name, calls):
    eager, ids = eager_model(name), padded_batch(False, 25)["input_ids"]
    ours = enable(copy.deepcopy(eager))
    ours.train().gradient_checkpointing_enable()
    positions = torch.tensor([[*range(9), *range(16)], [*range(25)]], device=DEVICE)
    assert_same_step(eager, ours, {"input_ids": ids, "position_ids": positions, "use_cache": False})
    assert_same_step(
        eager,
        ours,
        {
            "input_ids": ids,
            "attention_mask": (torch.arange(25, device=DEVICE) % 4 > 0).long().expand(2, -1),
            "use_cache": False,
        },
    )


@pytest.mark.parametrize("name", FIVE)
@torch.no_grad()
def test_no_tensor_has_an_element_for_each_query_and_key(name, calls):
    """The mode sees flashtune's operators from outside. A mask over V4's compressed entries would be a quarter."""
    fewer = {"indexer_n_heads": 4} if name == "qwen4_text" else {"index_n_heads": 2}
    ours, length = enable(eager_model(name, **fewer)), 1200
    layer = indexing_layer(ours)
    largest = LargestTensor()

    def measure(*_):
        largest.__exit__(None, None, None)
        raise StopIteration

    layer.register_forward_pre_hook(lambda *_: largest.__enter__() and None)
    layer.register_forward_hook(measure)
    with pytest.raises(StopIteration):
        ours(torch.randint(1, 99, (1, length), device=DEVICE))
    assert length < largest.elements < length**2 // 5


@pytest.mark.parametrize("name", ["deepseek_v32", "minimax_m3_vl_text"])
def test_a_layer_compiles_into_one_graph(name, calls):
    eager = eager_model(name)
    ours = enable(copy.deepcopy(eager))
    indexing_layer(ours).compile(fullgraph=True, backend="eager")
    assert_same_step(eager, ours, padded_batch(True) | {"use_cache": False})


def test_the_latent_is_not_expanded_even_under_an_adapter(calls):
    eager = eager_model("deepseek_v32")
    for layer in eager.model.layers:
        layer.self_attn.kv_b_proj.register_forward_hook(lambda _, given, out: out + given[0].sum(-1, keepdim=True) / 9)
    assert_same_step(eager, enable(copy.deepcopy(eager)), padded_batch(False))
    assert {tensors["k"].shape[2] for tensors, _ in calls} == {1}


@pytest.mark.parametrize("name", FIVE)
@torch.no_grad()
def test_the_switch_takes_these_models_and_gives_them_back(name, calls):
    model, inputs = eager_model(name), padded_batch(True, 25)
    if DEVICE == "cuda":
        model = model.half()
    model.set_attn_implementation("eager" if name == "deepseek_v4" else "sdpa")
    real, expected = inputs["attention_mask"].bool(), model(**inputs).logits
    with flashtune.enable():
        found = model(**inputs).logits
    assert ran(calls) == (True, True) and gap(found[real].float(), expected[real]) < (0.2 if DEVICE == "cuda" else 1e-4)
    calls.clear()
    assert torch.equal(model(**inputs).logits, expected) and not calls


def test_a_16_bit_indexer_stays_in_16_bits_and_dropout_is_refused(calls):
    ours = enable(eager_model("deepseek_v32", attention_dropout=0.1).bfloat16())
    ours(**padded_batch(False))
    assert {tensors["q"].dtype for tensors, _ in calls} == {torch.bfloat16}
    with pytest.raises(ValueError, match="no dropout"):
        ours.train()(**padded_batch(False))

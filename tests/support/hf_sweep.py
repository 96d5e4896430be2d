"""Builds a tiny model of any transformers architecture, and compares it on flashtune with eager attention."""

import copy
import inspect
import itertools

import pytest
import torch
import transformers
from hf_models import DEVICE, gap, padded_batch
from transformers.models.auto import modeling_auto

import flashtune.hf

KINDS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "encoder": (transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
}
ARCHITECTURES = [f"{kind}:{name}" for kind, (_, names) in KINDS.items() for name in names]
MOST_PARAMETERS = 10_000_000

# Each value, and the config fields that get it.
SIZES = {
    0: "pad_token_id decoder_start_token_id pad_index num_nextn_predict_layers",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers bos_token_id depth",
    2: """num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts eos_token_id
        encoder_layers decoder_layers num_encoder_layers num_decoder_layers max_window_layers zero_expert_num
        num_global_key_value_heads swa_num_key_value_heads linear_num_key_heads index_n_heads o_groups""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads
        num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads swa_num_attention_heads
        mamba_n_heads mamba_num_heads n_mamba_heads index_topk num_hidden_layers n_layer n_layers num_layers""",
    5: "sliding_window sliding_window_size attention_window_size attention_chunk_size",
    8: """head_dim d_kv kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim global_head_dim swa_head_dim rotary_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state ssm_state_size state_size chunk_size
        mamba_chunk_size local_attention hidden_size_per_layer_input laurel_rank""",
    16: "kv_lora_rank q_lora_rank o_lora_rank mamba_d_head mamba_head_dim mamba_headdim index_head_dim",
    32: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size intermediate_size d_ff ffn_dim n_inner dff
        hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size lru_width
        shared_intermediate_size intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size word_embed_proj_dim
        dense_intermediate_size moe_shared_expert_intermediate_size cross_attention_hidden_size hidden_size_global
        adapter_in_dim audio_hidden_size""",
    64: "mamba_d_ssm",
    99: "vocab_size vocab_size_per_layer_input decoder_vocab_size encoder_vocab_size",
}
SMALL = {field: value for value, fields in SIZES.items() for field in fields.split()}
# What the table above cannot guess.
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
# With so many heads in an indexer, no two keys tie at a score of 0. transformers breaks ties in no fixed way.
MANY_HEADS = {"index_n_heads": 24}
INDEXER = {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 4}
SPECIAL = {
    **dict.fromkeys(("deepseek_v32", "deepseek_v4", "glm_moe_dsa", "mistral_large4_text"), MANY_HEADS),
    **dict.fromkeys(("qwen4_text", "qwen4_exp_text", "qwen4_moe_text"), INDEXER | {"indexer_compress_ratio": 2}),
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 99},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [1, 1, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "esmc": {"num_key_value_heads": 4},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "neomme": {"head_dim": 16},
    "reformer": {"axial_pos_embds_dim": [16, 16]},
    "roc_bert": {"shape_vocab_size": 99, "pronunciation_vocab_size": 99},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
OFTEN_UNSET = "pad_token_id sliding_window head_dim num_key_value_heads num_experts_per_tok n_routed_experts vocab_size"


def small_fields(config):
    """Arguments that make a config of this class small, with each of its kinds of layer."""
    fields, depth = {}, getattr(config, "num_hidden_layers", None)
    layers, declared = SMALL["num_hidden_layers"], inspect.signature(type(config)).parameters
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = small_fields(value) | {"model_type": value.model_type}
        elif name not in declared:
            continue
        elif name in SMALL and (type(value) is int or name in OFTEN_UNSET.split()):
            fields[name] = SMALL[name]
        elif isinstance(value, list) and len(value) == depth:
            kinds = list(dict.fromkeys(value))
            fields[name] = [SMALL.get(name, kind) for kind in itertools.islice(itertools.cycle(kinds), layers)]
    if "kv_lora_rank" in fields:  # latent attention has no groups
        fields |= {"num_key_value_heads": SMALL["num_attention_heads"]}
    return fields | SPECIAL.get(config.model_type, {})


def tiny_model(architecture, **options):
    kind, name = architecture.split(":")
    fields = small_fields(transformers.AutoConfig.for_model(name))
    if kind == "causal" and name in KINDS["encoder"][1]:
        fields["is_decoder"] = True
    config = transformers.AutoConfig.for_model(name, **fields)
    return KINDS[kind][0].from_config(config, dtype=torch.float32, experts_implementation="eager", **options)


@torch.no_grad()
def pair(architecture):
    """A tiny model with eager attention, and its copy on flashtune."""
    torch.manual_seed(0)
    eager = tiny_model(architecture, attn_implementation="eager")
    for parameter in eager.parameters():  # so that attention is far from uniform, and no gate is shut
        parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return eager.to(DEVICE).eval(), flashtune.hf.enable(copy.deepcopy(eager))


def logits(model, padding):
    """At the real tokens."""
    inputs = padded_batch(left=padding == "left", length=12)
    if padding == "no":
        del inputs["attention_mask"]
        if model.config.model_type == "moshi":  # with no mask at all, its eager attention in 5.17 is not causal
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    real = inputs.get("attention_mask", inputs["input_ids"]) != 0
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :7]
        return model(**inputs, use_cache=False).logits
    return model(**inputs, use_cache=False).logits[real]


def decoded(model, cache):
    options = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "eos_token_id": None, "use_cache": True}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    options |= {"cache_implementation": cache} if cache == "static" else {}
    return torch.stack(model.generate(**padded_batch(left=True, length=6), **options).logits)


RUNS = {f"{padding} padding": (logits, padding) for padding in ("no", "left", "right")}
RUNS |= {f"{cache} cache": (decoded, cache) for cache in ("dynamic", "static")}


def refusal(architecture, model):
    """Why `enable` refuses the model, or None. Loading must agree."""
    try:
        flashtune.hf.enable(model)
    except ValueError as error:
        assert "flashtune cannot run" in str(error)
        with pytest.raises(ValueError, match="flashtune cannot run"), torch.device("meta"):
            tiny_model(architecture, attn_implementation="ftune")
        return str(error)
    return None


@torch.no_grad()
def compare(architecture, monkeypatch):
    """Returns "matches", "refused" or "untested", and the details. Fails on a model that is accepted and differs."""
    try:
        with torch.device("meta"):
            outline = tiny_model(architecture, attn_implementation="eager")
    except Exception as error:
        return "untested", f"no tiny config: {error!r}"
    if reason := refusal(architecture, outline):
        return "refused", reason
    if outline.num_parameters() > MOST_PARAMETERS:
        return "untested", f"no tiny config: {outline.num_parameters()} parameters"

    eager, ours = pair(architecture)

    asked, interface = [], transformers.AttentionInterface
    look_up = interface.get_interface
    monkeypatch.setattr(interface, "get_interface", lambda *args: asked.append(args[1]) or look_up(*args))
    compared, failure = [], None
    for name, (run, argument) in RUNS.items():
        try:
            expected = run(eager, argument)
            assert expected.isfinite().all()
        except Exception as error:
            failure = failure or error
            continue
        asked.clear()
        assert gap(run(ours, argument), expected) < 1e-4, name
        assert asked and set(asked) <= {"ftune", "flashtune_sparse"}, name
        compared.append(name)
    return ("matches", ", ".join(compared)) if compared else ("untested", f"eager attention fails: {failure!r}")

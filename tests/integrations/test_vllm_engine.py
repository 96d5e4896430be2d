"""A real vLLM engine on the CPU, with flashtune as its back end, against transformers' eager attention."""

import importlib
import os
import random

import pytest

if not os.environ.get("FLASHTUNE_TEST_VLLM"):
    pytest.skip("needs a process of its own, with vLLM; run .ci/vllm", allow_module_level=True)

import vllm_on_cpu  # isort: skip

import tokenizers
import torch
import transformers
import vllm
from support import recorded

from flashtune.core.counts import OURS, counts

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("cpu_path")]

SIZES = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SIZES | {"intermediate_size": 64, "num_key_value_heads": 2, "initializer_range": 0.2}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 16}
CAPPED = {"head_dim": 16, "query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0, "sliding_window": 20}
# By architecture: the module of vLLM that has it, and its config.
DECODERS = {
    "LlamaForCausalLM": ("llama", DECODER),
    "Gemma2ForCausalLM": ("gemma2", DECODER | CAPPED),
    "BloomForCausalLM": ("bloom", SIZES | {"initializer_range": 0.2}),
    "DeepseekV3ForCausalLM": ("deepseek_v2", DECODER | LATENT | {"num_key_value_heads": 4}),
}


def saved(folder, architecture, module, settings):
    """The model in transformers. Registering its class spares vLLM a process that would inspect it."""
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**settings, attn_implementation="eager")).eval().requires_grad_(False)
    model.save_pretrained(folder)
    own = getattr(importlib.import_module(f"vllm.model_executor.models.{module}"), architecture)
    vllm.ModelRegistry.register_model(architecture, own)
    return model


def prompts(*lengths):
    """Each is a prefix of the next, but for its last token."""
    tokens = random.Random(0).choices(range(3, 128), k=max(lengths))
    return [[*tokens[: length - 1], 5 + length] for length in lengths]


def assert_same_logprobs(engine, model, batch, tolerance=1e-3):
    """Gives the number of tokens that were found in the prefix cache."""
    sampling = vllm.SamplingParams(max_tokens=4, temperature=0, logprobs=0, detokenize=False, ignore_eos=True)
    counts.clear()
    results = engine.generate([{"prompt_token_ids": prompt} for prompt in batch], sampling, use_tqdm=False)
    assert counts[OURS] > 0
    for prompt, result in zip(batch, results, strict=True):
        tokens, steps = list(result.outputs[0].token_ids), result.outputs[0].logprobs
        expected = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        found = [step[token].logprob for step, token in zip(steps, tokens, strict=True)]
        assert found == pytest.approx(expected[range(4), tokens].tolist(), abs=tolerance)
    return sum(result.num_cached_tokens for result in results)


@pytest.mark.parametrize("architecture", DECODERS)
def test_chunked_prefill_cached_prefixes_and_decoding(tmp_path, architecture):
    model = saved(tmp_path, architecture, *DECODERS[architecture])
    with vllm_on_cpu.engine(tmp_path) as engine:
        assert assert_same_logprobs(engine, model, prompts(1, 17, 70, 75)) >= 16


def test_speculative_decoding(tmp_path):
    model = saved(tmp_path, "LlamaForCausalLM", *DECODERS["LlamaForCausalLM"])
    drafts = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 2}
    drafts["attention_backend"] = vllm_on_cpu.backend_name()
    with vllm_on_cpu.engine(tmp_path, speculative_config=drafts) as engine, recorded() as ran:
        assert_same_logprobs(engine, model, prompts(20))
    assert {1, 3} <= {bound.call.problem.queries for bound in ran}  # drafting, and verifying


def test_an_encoder_with_windows(tmp_path):
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    settings = SIZES | tokens | {"intermediate_size": 64, "local_attention": 16, "initializer_range": 0.2}
    model, batch = saved(tmp_path, "ModernBertModel", "modernbert", settings), prompts(2, 9, 50)
    pooling = {"runner": "pooling", "pooler_config": vllm.config.PoolerConfig(pooling_type="MEAN")}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(token): token for token in range(128)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    with vllm_on_cpu.engine(tmp_path, **pooling, max_num_batched_tokens=128, skip_tokenizer_init=False) as engine:
        results = engine.embed([{"prompt_token_ids": prompt} for prompt in batch], use_tqdm=False)
    for prompt, result in zip(batch, results, strict=True):
        mean = model(torch.tensor([prompt])).last_hidden_state[0].mean(0)
        assert result.outputs.embedding == pytest.approx((mean / mean.norm()).tolist(), abs=1e-4)

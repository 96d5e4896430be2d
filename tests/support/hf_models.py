"""Compares one tiny or pretrained model with its eager self. A script, so that each loads in a fresh process."""

import copy
import sys
import tempfile
from contextlib import nullcontext

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import flashtune.hf
from flashtune.runtime import passes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.15,  # so that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
TINY = {
    "llama": {},
    "mistral": {"sliding_window": 7},
    "gemma2": {"sliding_window": 7, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": {},
    "gpt_oss": {"sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": {"attention_chunk_size": 8, "num_local_experts": 2, "intermediate_size_mlp": 64},
}
PRETRAINED = {
    "openai-community/gpt2": "AutoModelForCausalLM",
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
}


def record_calls(monkeypatch):
    """The tensors and options of each forward call. Without a GPU they run on the CPU path, which is quicker."""
    seen = []

    def note(bound, tensors):
        is_forward = "d_out" not in tensors and "new_k" not in tensors
        return nullcontext(is_forward and seen.append((tensors, bound.options)))

    monkeypatch.setattr(passes, "uses_kernels", lambda q: q.is_cuda)
    monkeypatch.setattr(passes, "watchers", [note])
    torch.compiler.reset()
    return seen


def tiny_pair(kind):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SMALL | TINY[kind])
    eager = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    return eager.to(DEVICE).eval(), flashtune.hf.enable(copy.deepcopy(eager))


def padded_batch(left, length=20):
    ids = torch.randint(1, 99, (2, length), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    mask = torch.ones_like(ids)
    mask[1, : length // 3] = 0
    return {"input_ids": ids, "attention_mask": mask if left else mask.flip(1)}


def gap(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def assert_same_step(eager, ours, inputs, tolerance=1e-4):
    """Logits at the real tokens, and the gradients of all weights."""
    results = []
    for model in (eager, ours):
        model.zero_grad()
        logits = model(**inputs).logits
        if "attention_mask" in inputs and "decoder_input_ids" not in inputs and inputs["attention_mask"].ndim == 2:
            logits = logits[inputs["attention_mask"].bool()]
        logits.log_softmax(-1)[..., 5].mean().backward()
        results.append(
            (logits.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))
        )
    gaps = [gap(mine, theirs) for theirs, mine in zip(*results, strict=True)]
    assert max(gaps) < tolerance, gaps
    return gaps


def assert_same_generation(eager, ours, inputs, tokens, caches):
    options = {"max_new_tokens": tokens, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = eager.generate(**inputs, **options)
    for cache in caches:
        found = ours.generate(**inputs, **options, cache_implementation=cache, disable_compile=True)
        assert torch.equal(found.sequences, expected.sequences), cache
        assert gap(torch.stack(found.logits), torch.stack(expected.logits)) < 1e-4, cache


def check_tiny(kind):
    eager, ours = tiny_pair(kind)
    with tempfile.TemporaryDirectory() as folder:
        eager.save_pretrained(folder)
        loaded = AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="ftune", experts_implementation="eager"
        )
    assert_same_step(eager, loaded.to(DEVICE), padded_batch(left=False))
    positions = torch.tensor([[*range(9), *range(11)], [*range(20)]], device=DEVICE)
    packed = {"input_ids": padded_batch(False)["input_ids"], "position_ids": positions, "use_cache": False}
    assert_same_step(eager, ours, packed)
    caches = ["dynamic"] if kind == "llama4_text" else ["dynamic", "static"]  # transformers fails on its static cache
    assert_same_generation(eager, ours, padded_batch(left=True, length=6), 3 if DEVICE == "cpu" else 4, caches)


def check_pretrained(name):
    load = getattr(transformers, PRETRAINED[name]).from_pretrained
    eager, ours = (load(name, attn_implementation=kind, dtype=torch.float32).to(DEVICE) for kind in ("eager", "ftune"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, padding_side="left" if "Causal" in PRETRAINED[name] else "right"
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["translate English to German: The house by the river is very old.", "The capital of France is"]
    inputs = dict(tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE))
    targets = {"decoder_input_ids": inputs["input_ids"][:, :5]} if eager.config.is_encoder_decoder else {}
    print("logits, gradients:", assert_same_step(eager, ours, inputs | targets, tolerance=1e-3))
    if eager.can_generate():
        assert_same_generation(eager, ours, inputs, tokens=5, caches=["dynamic"])


if __name__ == "__main__":
    (check_tiny if sys.argv[1] in TINY else check_pretrained)(sys.argv[1])
    print("agrees")

"""transformers models on flashtune agree with eager attention."""

import os
from functools import partial

import pytest
import torch
from support import ROOT, python

transformers = pytest.importorskip("transformers")

from hf_models import DEVICE, PRETRAINED, TINY, assert_same_step, gap, padded_batch, record_calls, tiny_pair  # noqa: E402

import flashtune.hf  # noqa: E402

BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"
WEIGHTS = pytest.mark.skipif(
    "FLASHTUNE_TEST_WEIGHTS" not in os.environ, reason="set FLASHTUNE_TEST_WEIGHTS=1 to download models"
)


calls = pytest.fixture(record_calls, name="calls")


@pytest.mark.parametrize("name", [*TINY, *(pytest.param(name, marks=WEIGHTS) for name in PRETRAINED)])
def test_a_model_agrees_in_a_fresh_process(name):
    interpret = name not in ("qwen3", "llama4_text")  # these two add nothing that a kernel sees
    done = python(ROOT / "tests/support/hf_models.py", name, interpret=interpret, timeout=1800)
    assert done.stdout.endswith("agrees\n"), done.stderr[-3000:]


def test_known_patterns_need_no_dense_mask_and_no_copy_of_k(calls):
    _, ours = tiny_pair("mistral")
    ours(**padded_batch(left=False))
    ours(padded_batch(False)["input_ids"], position_ids=torch.arange(20, device=DEVICE)[None] % 8, use_cache=False)
    ours.generate(**padded_batch(left=True), max_new_tokens=2, cache_implementation="static", disable_compile=True)
    assert all(tensors["k"].shape[-2] == 1 for tensors, _ in calls)
    assert all(tensors["attn_mask"].shape[2] == 1 for tensors, _ in calls if "attn_mask" in tensors)
    assert calls[0][1].left == 6 and calls[2][0]["cu_seqlens_q"].tolist() == [0, 8, 16, 20, 28, 36, 40]


def test_a_users_own_mask_and_an_unknown_pattern(calls):
    eager, ours = tiny_pair("llama")
    ids = padded_batch(False)["input_ids"]
    mask = torch.where(torch.rand(2, 1, 20, 20, device=DEVICE) < 0.3, -1e9, 0.0)
    assert_same_step(eager, ours, {"input_ids": ids, "attention_mask": mask})
    made = transformers.masking_utils.create_causal_mask(
        ours.config, torch.empty(2, 20, 0, device=DEVICE), None, None, or_mask_function=lambda b, h, q, k: k < 5
    )
    assert made.shape == (2, 1, 20, 20) and (made[0, 0, 0] == 0).sum() == 5


def assert_batching_gives_the_tokens_of_generate(eager, ours, prompts):
    """A step holds 24 tokens, so prompts are prefilled in chunks while others decode."""
    settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    limits = transformers.ContinuousBatchingConfig(max_batch_tokens=24, num_blocks=16)
    results = ours.generate_batch(prompts, settings, limits, progress_bar=False)
    found = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    for prompt in prompts:
        ids = torch.tensor([prompt], device=DEVICE)
        expected = eager.generate(ids, settings, attention_mask=torch.ones_like(ids))
        assert found[tuple(prompt)] == expected[0, len(prompt) :].tolist()
    assert ours.config._attn_implementation == "ftune"


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_continuous_batching(calls, kind):
    prompts = [torch.randint(1, 50, (length,)).tolist() for length in (3, 40, 11, 1)]
    assert_batching_gives_the_tokens_of_generate(*tiny_pair(kind), prompts)
    assert any("block_table" in tensors for tensors, _ in calls)


@WEIGHTS
def test_continuous_batching_of_a_real_model(cpu_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32)
    texts = ["The capital of France is", "One, two, three, " * 6, "Hello", "def fibonacci(n):"]
    models = (load(attn_implementation=kind).to(DEVICE) for kind in ("eager", "ftune"))
    prompts = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    assert_batching_gives_the_tokens_of_generate(*models, prompts)


def test_cu_seq_lens_separate_documents(calls):
    eager, ours = tiny_pair("llama")
    ids, offsets = padded_batch(False)["input_ids"][:1], torch.tensor([0, 9, 20], device=DEVICE)
    packed = ours(ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    assert gap(packed[:, 9:], eager(ids[:, 9:]).logits) < 1e-4


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_prompt_of_6_in_a_static_cache_of_16(calls, padded, compiled):
    eager, ours = tiny_pair("llama")
    inputs = padded_batch(left=True, length=6)
    real = inputs["attention_mask"].bool() | (not padded)
    inputs = inputs if padded else {"input_ids": inputs["input_ids"]}
    cache = transformers.StaticCache(ours.config, max_cache_len=16)
    cache.early_initialization(2, 1, 16, torch.float32, DEVICE)
    run = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    with torch.no_grad():
        assert gap(run(**inputs, past_key_values=cache).logits[real], eager(**inputs).logits[real]) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_compiled_generation(calls, kind):
    eager, ours = tiny_pair(kind)
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend=BACKEND if kind == "llama" else "aot_eager")
    inputs = padded_batch(left=True, length=6) | {"max_new_tokens": 5, "do_sample": False}
    found = ours.generate(**inputs, cache_implementation="static", disable_compile=True)
    assert torch.equal(found, eager.generate(**inputs))


@pytest.mark.parametrize("batch", ["padded", "packed"])
def test_compiled_training_with_a_window_needs_no_dense_mask(calls, batch):
    eager, ours = tiny_pair("mistral")
    inputs = padded_batch(left=False) | {"use_cache": False}
    if batch == "packed":
        inputs |= {"position_ids": torch.arange(20, device=DEVICE)[None] % 8}
        del inputs["attention_mask"]
    assert_same_step(eager, torch.compile(ours, fullgraph=True, backend="aot_eager"), inputs)
    assert all(options.left == 6 for _, options in calls) and len(calls) == 2


def test_autocast_and_gradient_checkpointing(calls):
    eager, ours = tiny_pair("llama")
    ours.train().gradient_checkpointing_enable()
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same_step(eager, ours, padded_batch(left=False), tolerance=0.1)
    assert {tensors["q"].dtype for tensors, _ in calls} == {torch.bfloat16} and len(calls) == 4


def test_an_encoder_decoder_with_a_position_bias(calls):
    config = transformers.T5Config(
        vocab_size=99, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    eager, ours = (
        transformers.AutoModelForSeq2SeqLM.from_config(
            config.__class__(**config.to_dict()), attn_implementation="eager"
        )
        for _ in range(2)
    )
    ours.load_state_dict(eager.state_dict())
    inputs = padded_batch(left=False)
    inputs["decoder_input_ids"] = inputs["input_ids"][:, :7]
    assert_same_step(eager.to(DEVICE).eval(), flashtune.hf.enable(ours).to(DEVICE).eval(), inputs)
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("more", "packed"),
    [
        ({"use_cache": False}, True),
        ({"use_cache": True}, False),
        ({"use_cache": False, "attention_mask": torch.ones(1, 6, dtype=torch.long, device=DEVICE)}, False),
    ],
)
def test_position_ids_pack_only_with_no_cache_and_no_mask(calls, more, packed):
    eager, ours = tiny_pair("llama")
    ids, positions = padded_batch(False)["input_ids"][:1, :6], torch.tensor([[0, 1, 2, 0, 1, 2]], device=DEVICE)
    found, alone = ours(ids, position_ids=positions, **more).logits, eager(ids[:, 3:]).logits
    assert gap(found, eager(ids, position_ids=positions, **more).logits) < 1e-4
    assert (gap(found[:, 3:], alone) < 1e-4) == packed
    offsets = torch.tensor([0, 3, 6], device=DEVICE)
    if "attention_mask" in more:
        with pytest.raises(ValueError, match="cannot combine packed sequences with padding"):
            ours(ids, position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, **more)
    else:
        found = ours(ids, position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, **more).logits
        assert gap(found[:, 3:], alone) < 1e-4


def test_a_packed_bidirectional_batch_keeps_its_documents_apart():
    from flashtune.integrations.transformers.masks import make_mask

    masks = transformers.masking_utils
    packed = masks.packed_sequence_mask_function(torch.tensor([[0, 0, 1, 1, 1]]))
    function = masks.and_masks(masks.bidirectional_mask_function, packed)
    pattern = make_mask(1, 5, 5, mask_function=function, allow_is_bidirectional_skip=False, device="cpu")
    assert not pattern.causal and pattern.documents.tolist() == [0, 2, 5]

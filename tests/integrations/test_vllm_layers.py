"""The vLLM back end inside vLLM's own layers: what it refuses, what it computes, and what it compiles at start-up."""

import os
import pickle
import random
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace

import pytest

if not os.environ.get("FLASHTUNE_TEST_VLLM"):
    pytest.skip("needs a process of its own, with vLLM; run .ci/vllm", allow_module_level=True)

import vllm_on_cpu  # isort: skip

import null_gpu
import torch
import transformers
import vllm
from support import problem, python
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, CrossAttention, EncoderOnlyAttention, MLAAttention
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from flashtune.compiler.signature import variant_of
from flashtune.core.errors import FlashtuneError
from flashtune.core.problem import step_sizes
from flashtune.integrations.vllm import backend_name, register
from flashtune.measure.accuracy import Checker
from flashtune.measure.inputs import make_inputs
from flashtune.runtime import ahead, dispatch

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("cpu_path")]

HAS_OWN_NAME = backend_name() == "FLASHTUNE"
MIXED = ((1, 20, 50), (2, 3, 40), (2, 1, 70))
LATENT = {"kv_lora_rank": 512, "q_lora_rank": None, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
for model in (LlamaForCausalLM, DeepseekV3ForCausalLM):  # or vLLM starts a process to inspect it
    vllm.ModelRegistry.register_model(model.__name__, model)


@pytest.fixture
def configured(tmp_path):
    """Gives a context in which layers are built as for an engine with these arguments."""

    @contextmanager
    def configured(architecture="LlamaForCausalLM", **changes):
        kind = getattr(transformers, architecture).config_class
        kind(architectures=[architecture], max_position_embeddings=2**17).save_pretrained(tmp_path)
        settings = vllm_on_cpu.small_settings() | {"dtype": "bfloat16", "skip_tokenizer_init": True} | changes
        config = vllm.EngineArgs(str(tmp_path), **settings).create_engine_config()
        torch.set_default_dtype(config.model_config.dtype)
        try:
            with set_current_vllm_config(config), torch.inference_mode():
                yield config
        finally:
            torch.set_default_dtype(torch.float32)

    return configured


def layer_for(config, posed, kind=Attention, **more):
    sizes = posed.heads, posed.head_dim, posed.head_dim**-0.5
    more |= {"num_kv_heads": posed.kv_heads, "logits_soft_cap": posed.softcap, "cache_config": config.cache_config}
    window = posed.window[0] + 1 or None
    return kind(*sizes, per_layer_sliding_window=window, prefix="layers.0.attn", **more)


def mla_layer(config, heads):
    def expand(latents):
        return latents.new_empty(len(latents), heads * 256), None

    expand.weight = torch.empty(0)
    layer = MLAAttention(
        heads, 0.1, **LATENT, kv_b_proj=expand, cache_config=config.cache_config, prefix="layers.0.attn"
    )
    layer.impl.dcp_world_size = 1  # vLLM 0.26 sets it in the layer's first call
    return layer


def builder_for(layer, config):
    if isinstance(layer, EncoderOnlyAttention):  # the model runner makes its spec up
        spec = SimpleNamespace(block_size=16, dtype=layer.dtype)
    else:
        spec = layer.get_kv_cache_config(config).spec if HAS_OWN_NAME else layer.get_kv_cache_spec(config)
    return layer.attn_backend.get_builder_cls()(spec, [layer.layer_name], config, torch.device("cpu"))


def batch_of(queries, keys, table, slots=None, **more):
    offsets, lengths = torch.tensor([0, *accumulate(queries)]).int(), torch.tensor(keys).int()
    sizes = {"num_reqs": len(keys), "num_actual_tokens": sum(queries), "max_query_len": max(queries)}
    tensors = {"query_start_loc": offsets, "query_start_loc_cpu": offsets, "block_table_tensor": table}
    tensors |= {"seq_lens": lengths, "seq_lens_cpu_upper_bound": lengths, "slot_mapping": slots}
    return CommonAttentionMetadata(**sizes | tensors | more, max_seq_len=max(keys))


def run(layer, config, step, *operands, slots=None):
    with set_forward_context({layer.layer_name: step}, config, slot_mapping={layer.layer_name: slots}):
        return layer(*operands)


def step_inputs(kinds=MIXED, **more):
    shape = {"heads": 4, "kv_heads": 2, "dim": 32, "causal": True, "varlen": True, "page_size": 16} | more
    return make_inputs(problem("forward", **step_sizes(kinds), step=kinds, **shape), "cpu")


def slots_of(inputs, counts):
    """Those of each sequence's last tokens."""
    table, lengths = inputs.tensors["block_table"].long(), zip(inputs.k_lengths, counts, strict=True)
    places = [(row, key) for row, (keys, count) in enumerate(lengths) for key in range(keys - count, keys)]
    return torch.tensor([table[row, key // 16] * 16 + key % 16 for row, key in places])


def take_from_cache(inputs, layer, slots, heads_first=False):
    """Gives the layer the inputs' cache without the tokens in `slots`, and returns those as the model computes them."""
    pages, dim = torch.cat([inputs.tensors["k"].float(), inputs.tensors["v"].float()], -1), inputs.problem.head_dim
    new = pages.flatten(0, 1)[slots].clone()
    pages.flatten(0, 1)[slots] = 0
    cache = pages.to(inputs.tensors["k"].dtype).view(layer.kv_cache_torch_dtype).transpose(1, 2)
    layer.kv_cache = cache.contiguous() if heads_first else cache
    return [(x * scale.view(-1, 1)).bfloat16() for x, scale in zip(new.split(dim, -1), scales_of(layer), strict=True)]


def scales_of(layer):
    return layer._k_scale, layer._v_scale


def assert_accurate(inputs, out):
    assert Checker(inputs).refusal({"out": out.view_as(inputs.d_out)}) is None


DECODERS = {
    "window and sinks": ({"window": (17, -1), "sinks": True}, {}),
    "softcap, heads first": ({"softcap": 2.0}, {}),
    "fp8": ({"fp8_cache": True}, {"kv_cache_dtype": "fp8"}),
    "fp8, a scale for each head": ({"fp8_cache": True, "window": (30, -1)}, {"kv_cache_dtype": "fp8_e4m3"}),
    "drafts that see ahead": ({"causal": False, "window": (9, 9)}, {"attention_config": {"use_non_causal": True}}),
}


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_writes_its_cache_and_attends_to_it(configured, name):
    features, arguments = DECODERS[name]
    inputs = step_inputs(**features)
    posed, tensors, slots = inputs.problem, inputs.tensors, slots_of(inputs, inputs.q_lengths)
    with configured(**arguments) as config:
        layer = layer_for(config, posed, **{"sinks": tensors["sinks"]} if posed.sinks else {})
        if posed.fp8_cache:
            scales = torch.tensor([[0.125, 0.0625], [0.25, 0.5]], dtype=torch.float32)
            layer._k_scale, layer._v_scale = scales if "head" in name else scales[:, 0]
            tensors["k_descale"], tensors["v_descale"] = scales_of(layer)
        k, v = take_from_cache(inputs, layer, slots, heads_first="first" in name)
        batch = batch_of(inputs.q_lengths, inputs.k_lengths, tensors["block_table"], causal=posed.causal)
        out = run(layer, config, builder_for(layer, config).build(0, batch), tensors["q"], k, v, slots=slots)
    assert_accurate(inputs, out)


def test_cross_attention_writes_the_encoders_keys_once(configured):
    inputs = step_inputs(((2, 3, 40), (1, 3, 21)), causal=False)
    tensors, slots = inputs.tensors, slots_of(inputs, inputs.k_lengths)
    encoded = {"encoder_seq_lens": tensors["cache_seqlens"], "encoder_seq_lens_cpu": tensors["cache_seqlens"].numpy()}
    with configured() as config:
        layer = layer_for(config, inputs.problem, CrossAttention)
        builder, (k, v) = builder_for(layer, config), take_from_cache(inputs, layer, slots)
        for decoded, new in ((3, (k, v)), (6, (None, None))):
            step = builder.build(0, batch_of(inputs.q_lengths, [decoded] * 3, tensors["block_table"], **encoded))
            assert_accurate(inputs, run(layer, config, step, tensors["q"], *new))


def test_mla_decodes_over_an_fp8_latent(configured):
    inputs = step_inputs(((2, 1, 40), (1, 1, 70)), kv_heads=1, dim=576, v_dim=512, fp8_cache=True)
    tensors, inputs.extra["softmax_scale"] = inputs.tensors, 0.1
    with configured("DeepseekV3ForCausalLM", kv_cache_dtype="fp8") as config:
        layer = mla_layer(config, heads=4)
        tensors["k_descale"] = tensors["v_descale"] = layer._k_scale.fill_(0.03)
        step = builder_for(layer, config).build(0, batch_of(inputs.q_lengths, inputs.k_lengths, tensors["block_table"]))
        out, _ = layer.impl.forward_mqa(tensors["q"].split(512, -1), tensors["k"][:, :, 0], step, layer)
    assert_accurate(inputs, out)


def test_a_step_that_was_captured_follows_the_buffers(configured):
    """As in a mixed graph: built once on an even batch, and then run on a padded, uneven one."""
    inputs = step_inputs(((1, 5, 40), (1, 1, 70)))
    tensors = inputs.tensors
    with configured() as config:
        compilation = config.compilation_config
        compilation.cudagraph_mode, compilation.max_cudagraph_capture_size = CUDAGraphMode.FULL, 8
        layer, batch = layer_for(config, inputs.problem), batch_of([2] * 4, [2] * 4, torch.zeros(4, 8).int())
        step = builder_for(layer, config).build_for_cudagraph_capture(batch)
        layer.kv_cache = torch.cat([tensors["k"], tensors["v"]], -1).transpose(1, 2)
        batch.query_start_loc.copy_(torch.tensor([0, 5, 6, 6, 6]))
        batch.seq_lens.copy_(torch.tensor([40, 70, 0, 0]))
        batch.block_table_tensor[:2, :5] = tensors["block_table"]
        out = run(layer, config, step, torch.cat([tensors["q"], tensors["q"][:2]]), None, None)
    assert_accurate(inputs, out[:6])
    assert not out[6:].any()


@pytest.mark.parametrize(
    ("arguments", "variables", "dim", "words"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, {}, 64, "kv_cache_dtype not supported"),
        ({"kv_cache_dtype": "float16"}, {}, 64, "a float16 cache needs a model of that dtype|incompatible"),
        ({"kv_cache_dtype": "fp8", "dtype": "float32"}, {}, 64, "an FP8 cache needs"),
        ({"block_size": 8}, {}, 64, "block_size not supported"),
        ({}, {}, 640, "head_size not supported"),
        ({}, {"VLLM_BATCH_INVARIANT": True}, 64, "batch invariance not supported"),
    ],
)
def test_vllm_refuses_what_is_not_declared(configured, monkeypatch, arguments, variables, dim, words):
    with pytest.raises(ValueError, match=words), configured(**arguments) as config:
        for name, value in variables.items():
            monkeypatch.setitem(vars(vllm.envs), name, value)
        layer_for(config, problem(dim=dim))


@pytest.mark.parametrize("mask", ["rswa_window", "is_diffusion", "is_mm_prefix_lm"])
def test_a_mask_that_flashtune_lacks_is_refused_at_start_up(configured, monkeypatch, mask):
    with configured() as config, pytest.raises((ValueError, FlashtuneError), match=r"flashtune lacks|not supported"):
        monkeypatch.setattr(type(config.model_config), mask, property(lambda _: 128))
        layer_for(config, problem())


def test_registering_takes_no_other_plugins_name():
    custom = AttentionBackendEnum.CUSTOM
    register_backend(custom, "theirs.Backend")
    register()
    assert custom.get_path() == "theirs.Backend"
    custom.clear_override()
    register()
    assert custom.is_overridden() != HAS_OWN_NAME


def test_a_spawned_process_reads_the_name_before_it_loads_plugins():
    pickled = pickle.dumps(AttentionBackendEnum[backend_name()])
    done = python("-c", f"import pickle; print(pickle.loads({pickled!r}).name)")
    assert done.stdout.split()[-1:] == [backend_name()], done.stderr


@pytest.fixture
def binaries(monkeypatch, request):
    """Calls go to a made-up card. Gives the binaries that were asked for, by their variants."""
    functions = "cuLaunchKernelEx", "cuTensorMapEncodeTiled", "cuTensorMapReplaceAddress"
    null_gpu.install(monkeypatch, SimpleNamespace(formats={}, **dict.fromkeys(functions, "".format)), request.param)
    asked, compile_plan = {}, dispatch.compile_plan

    def noting(plan, device):
        asked.update({variant_of(launch): launch.name for launch in plan.launches})
        return compile_plan(plan, device)

    monkeypatch.setattr(dispatch, "compile_plan", noting)
    monkeypatch.setattr(ahead, "is_compiled", lambda *_: True)
    return asked


LIMITS = {"max_model_len": 2**15, "max_num_seqs": 256, "max_num_batched_tokens": 2048}


def random_batches(count):
    """Decoding beside up to two chunks. The table is a little wider than the longest sequence, as in the engine."""
    draw = random.Random(0)
    for _ in range(count):
        chunks = [round(2 ** draw.uniform(1, 9.5)) for _ in range(draw.randrange(3))]
        queries = [1] * round(2 ** draw.uniform(0, 7.9) - bool(chunks)) + chunks
        keys = [count + draw.randrange(2) * round(2 ** draw.uniform(0, 11)) for count in queries]
        yield batch_of(queries, keys, torch.empty(len(keys), 2056, dtype=torch.int32))


@pytest.mark.parametrize(
    ("binaries", "shape", "kind", "arguments"),
    [
        ("h200", {"heads": 32, "kv_heads": 8, "dim": 128}, Attention, {}),
        ("h200", {"heads": 14, "kv_heads": 2, "window": (127, -1)}, Attention, {"kv_cache_dtype": "fp8"}),
        ("a100", {"heads": 8, "kv_heads": 1, "dim": 256}, Attention, {}),
        ("h200", {"heads": 12}, EncoderOnlyAttention, {}),
    ],
    indirect=["binaries"],
)
def test_no_step_needs_a_kernel_that_start_up_did_not_compile(configured, binaries, shape, kind, arguments):
    posed = problem(**shape)
    with configured(**LIMITS, **arguments) as config:
        layer = layer_for(config, posed, kind)
        builder, at_start_up = builder_for(layer, config), dict(binaries)
        pages = torch.empty(9, 3, 16, posed.kv_heads, 2 * posed.head_dim, dtype=layer.kv_cache_torch_dtype)
        layouts = [pages[:, 0].contiguous().transpose(1, 2), pages[:, 0].transpose(1, 2).contiguous()]
        layouts.append(pages[:, 1].transpose(1, 2))  # the layers share each block
        widths = [heads * posed.head_dim for heads in (posed.heads, posed.kv_heads, posed.kv_heads)]
        for number, batch in enumerate(random_batches(60)):
            layer.kv_cache = layouts[number % 3]
            run(
                layer,
                config,
                builder.build(0, batch),
                *torch.empty(batch.num_actual_tokens, sum(widths)).split(widths, 1),
            )
    assert at_start_up and [name for variant, name in binaries.items() if variant not in at_start_up] == []


@pytest.mark.parametrize("binaries", ["h200"], indirect=True)
def test_nor_does_a_step_of_mla(configured, binaries, monkeypatch):
    monkeypatch.setattr("vllm.model_executor.layers.attention.mla_attention.merge_attn_states", lambda **_: None)
    with configured("DeepseekV3ForCausalLM", **LIMITS) as config:
        layer, cache = mla_layer(config, heads=16), torch.empty(9, 16, 576)
        builder, at_start_up = builder_for(layer, config), dict(binaries)
        for batch in random_batches(30):
            step = builder.build(0, replace(batch, block_table_tensor=batch.block_table_tensor.zero_()))
            if tokens := step.num_decode_tokens:
                layer.impl.forward_mqa(torch.empty(tokens, 16, 576), cache, step, layer)
            if tokens := step.num_actual_tokens - tokens:
                q, latents, out = torch.empty(tokens, 16, 192), torch.empty(tokens, 576), torch.empty(tokens, 2048)
                layer.impl.forward_mha(q, latents[:, :512], latents[:, None, 512:], cache, step, layer._k_scale, out)
    assert at_start_up and [name for variant, name in binaries.items() if variant not in at_start_up] == []

"""A model's attention calls: recorded on the meta device, or assumed from its config.json."""

import http.server
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
from support import ROOT

from flashtune.core.errors import FlashtuneError
from flashtune.workloads import models
from flashtune.workloads.file import choose_workloads, read_workloads

GPT2 = {"model_type": "gpt2", "n_head": 12, "n_embd": 768, "n_positions": 1024}


@pytest.fixture
def load(tmp_path):
    def load(config, keys=""):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        (tmp_path / "w.yaml").write_text(f"workloads:\n- {{model: ., {keys}}}")
        return read_workloads(tmp_path / "w.yaml")

    return load


@pytest.fixture
def no_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


@pytest.fixture
def default_config(monkeypatch):
    """Gives a model type's default config. Models are recorded in this process, which saves an import for each."""
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setitem(sys.modules, "kernels", None)
    from flashtune.workloads.recording.run import record_calls

    def default_config(kind):
        if kind not in transformers.CONFIG_MAPPING:
            pytest.skip(f"this transformers has no {kind}")
        return transformers.CONFIG_MAPPING[kind]().to_json_string()

    monkeypatch.setattr(models, "_record", record_calls)
    return default_config


def shapes(workloads, pass_="forward"):
    return {str(found).split(maxsplit=2)[2] for found in workloads.problems if found.pass_ == pass_}


REAL_CALLS = {
    "whisper": {"4x1500x6x64", "4x448x6x64 causal", "4x448:1500x6x64"},
    "siglip": {"4x64x12x64", "4x196x12x64"},
    "clip": {"4x77x8x64 causal", "4x50x12x64"},
    "clip_vision_model": {"4x50x12x64"},
    "longformer": {"4x512x12x64 window=256,256"},
    "modernbert": {"4x4096x12x64", "4x4096x12x64 window=64,64"},
    "gpt_neo": {"4x2048x16x128 causal", "4x2048x16x128 causal window=255,-1"},
    "gemma4": {"4x4096x8/4x512 causal", "4x4096x8/4x256 causal window=511,-1"},
    "llava": {"4x2048x32x128 causal", "4x577x16x64"},
}


@pytest.mark.parametrize("kind", REAL_CALLS)
def test_a_model_gives_its_real_calls(load, default_config, monkeypatch, kind):
    config = default_config(kind)
    assert shapes(load(config, "passes: forward")) == REAL_CALLS[kind]
    monkeypatch.setattr(models, "_record", lambda config: "it was not run")
    assert shapes(load(config, "passes: forward")) == REAL_CALLS[kind]


def test_deepseek_v4_has_its_dim_of_512(load, default_config):
    config = json.loads(default_config("deepseek_v4"))
    fewer = {key: value[:4] for key, value in config.items() if key.endswith("layer_types")}
    problems = load(config | fewer | {"num_hidden_layers": 4}).problems
    assert (64, 1, 512) in {(found.heads, found.kv_heads, found.head_dim) for found in problems}
    assert not [found for found in problems if found.head_dim == 64]


def test_a_sparse_model_has_its_indexer_and_its_latent(load, default_config):
    if not hasattr(pytest.importorskip("transformers.masking_utils"), "create_compression_mask"):
        pytest.skip("needs the sparse models of a later transformers")
    config = json.loads(default_config("deepseek_v32"))
    fewer = {key: value[:1] for key, value in config.items() if key.endswith("layer_types")}
    assert set(map(str, load(config | fewer | {"num_hidden_layers": 1}, "batch: 1, seq_len: 8192").problems)) == {
        *(f"{name} bf16 1x8192x128/1x576/512 topk=2048 k-is-v" for name in ("forward", "backward")),
        "forward bf16 1x1:8192x128/1x576/512 topk=2048 k-is-v",
        *(f"forward bf16 1x{lengths}x64/1x128 topk=2048 indexer" for lengths in ("8192", "1:8192")),
    }


def test_layoutlmv3_has_its_text_and_its_patches(load, default_config):
    assert {found.keys for found in load(default_config("layoutlmv3")).problems} == {512, 512 + 197}


def test_cross_attention_keeps_its_keys_when_the_text_is_shortened(load, default_config):
    workloads = load(default_config("whisper"), "seq_len: 128, batch: 2")
    assert shapes(workloads) == {"2x1500x6x64", "2x128x6x64 causal", "2x128:1500x6x64"}
    assert shapes(workloads, "decode") == {"2x1:128x6x64", "2x1:1500x6x64"}


def test_cross_attention_that_runs_only_beside_an_image_is_found(load, default_config):
    assert "4x128:4100x32/8x128 dense-mask" in shapes(load(default_config("mllama"), "seq_len: 128"))


def test_an_encoder_whose_config_stands_in_is_not_taken_for_its_decoder(load, default_config):
    config = json.loads(default_config("led")) | {"encoder_layers": 1, "decoder_layers": 1, "attention_window": 512}
    workloads = load(config)
    assert "4x2048x16x64 window=256,256" in shapes(workloads)
    assert shapes(workloads, "decode") == {"4x1:2048x16x64"}


def test_a_window_that_a_longer_text_needs_is_kept(load, default_config):
    config = json.loads(default_config("mistral")) | {"num_hidden_layers": 1}
    assert shapes(load(config, "seq_len: 32k")) == {"4x32768x32/8x128 causal window=4095,-1"}
    assert shapes(load(config | {"sliding_window": 128}), "decode") == {"4x1:4096x32/8x128 window=127,-1"}


def test_a_model_is_recorded_in_a_process_of_its_own_and_its_code_never_runs(load, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    remote = {"auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    workloads = load({"model_type": "clip_vision_model", "num_hidden_layers": 1} | remote)
    assert (shapes(workloads), workloads.notes) == ({"4x50x12x64"}, [])
    (note,) = load(GPT2 | {"model_type": "custom"} | remote).notes
    assert "does not know the model type 'custom'" in note and "Assumed: 4x1024x12x64 causal" in note
    assert not (tmp_path / "ran").exists()


MODELS = [
    (
        {"model_type": "t5", "num_heads": 8, "d_kv": 64, "relative_attention_num_buckets": 32},
        "forward bf16 4x2048x8x64 dense-mask",
    ),
    (GPT2, "forward bf16 4x1024x12x64 causal"),
    (GPT2 | {"attn_pdrop": 0.1}, "backward bf16 4x1024x12x64 causal dropout"),
    ({"model_type": "bert", "num_attention_heads": 12, "hidden_size": 768}, "backward bf16 4x2048x12x64"),
    ({"torch_dtype": "float16", "text_config": {"model_type": "llama"}}, "decode fp16 4x1:2048x32x128"),
    (
        {"model_type": "gemma2", "sliding_window": 512, "attn_logit_softcapping": 50.0},
        "forward bf16 4x2048x8/4x256 causal window=511,-1 softcap",
    ),
    ({"n_head": 8.0, "num_kv_heads": "2", "n_embd": 512}, "forward bf16 4x2048x8/2x64 causal"),
    ({"n_head": 71, "hidden_size": 4544, "multi_query": True}, "decode bf16 4x1:2048x71/1x64"),
    (
        {"num_attention_heads": 16, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
        "forward bf16 4x2048x16x192/128 causal",
    ),
]


@pytest.mark.parametrize(("config", "expected"), MODELS)
def test_without_transformers_the_config_is_read(tmp_path, no_transformers, config, expected):
    (tmp_path / "config.json").write_text(json.dumps(config))
    for model in (tmp_path, tmp_path / "config.json"):
        workloads = choose_workloads(None, [str(model)], False)
        assert expected in map(str, workloads.problems)
        assert "Assumed: 4x" in workloads.notes[0]


def blocks(*attentions):
    return {"block_configs": [{"attention": attention, "ffn": {"ffn_mult": 2.6}} for attention in attentions]}


WIDE = {"num_attention_heads": 64, "hidden_size": 8192, "num_key_value_heads": None}
GROUPS_OF_8, ABSENT = {"n_heads_in_group": 8, "no_op": False}, {"n_heads_in_group": None, "no_op": True}
LAYERS_THAT_DIFFER = {
    "Nemotron Super": (WIDE | blocks(GROUPS_OF_8, ABSENT, GROUPS_OF_8), {"64/8x128 causal"}),
    "Nemotron 51B": (
        WIDE | blocks({"replace_with_linear": True}, {"n_heads_in_group": 64}, GROUPS_OF_8 | {"window_length": 128}),
        {"64/1x128 causal", "64/8x128 causal window=127,-1"},
    ),
    "DeciLM": (WIDE | {"num_key_value_heads_per_layer": [4, 4, 2]}, {"64/4x128 causal", "64/2x128 causal"}),
    "OpenELM": (
        {"head_dim": 64, "num_query_heads": [12, 16], "num_kv_heads": [3, 4]},
        {"12/3x64 causal", "16/4x64 causal"},
    ),
    "odd blocks": (WIDE | {"block_configs": [None, 3, {"attention": []}]}, {"64x128 causal"}),
}


@pytest.mark.parametrize("name", LAYERS_THAT_DIFFER)
def test_heads_are_read_layer_by_layer(load, no_transformers, name):
    config, expected = LAYERS_THAT_DIFFER[name]
    assert shapes(load(config)) == {f"4x2048x{shape}" for shape in expected}


TOWERS = {
    "Kimi K3": ({"vt_num_attention_heads": 12, "vt_hidden_size": 1024, "qkv_hidden_size": 1536}, "12x128"),
    "Kimi K2.5": ({"vt_num_attention_heads": 16, "vt_hidden_size": 1152}, "16x72"),
    "Qwen2-VL": ({"num_heads": 16, "embed_dim": 1280, "hidden_size": 3584}, "16x80"),
}


@pytest.mark.parametrize("name", TOWERS)
def test_a_tower_for_images_of_any_size_is_read(load, no_transformers, name):
    tower, expected = TOWERS[name]
    config = {"text_config": GPT2, "vision_config": tower | {"patch_size": 14}}
    for workloads in (load(config), load({"thinker_config": config})):
        assert shapes(workloads, "backward") == {"4x1024x12x64 causal", f"4x1024x{expected}"}
        assert len(workloads.notes) == 1


@pytest.mark.parametrize("part", ["vision_config", "visual", "audio_config", "speech_encoder_config"])
def test_a_part_that_cannot_be_read_gets_a_note(load, no_transformers, part):
    workloads = load(GPT2 | {part: {"depth": 27}, "quantization_config": {"bits": 4}})
    assert len(workloads.notes) == 2 and f"its {part} is left out" in workloads.notes[0]


def test_a_workload_overrides_its_model(load, no_transformers):
    assert shapes(load(GPT2, "batch: [8, 32], passes: decode"), "decode") == {"8x1:1024x12x64", "32x1:1024x12x64"}
    with pytest.raises(FlashtuneError, match=r"line 2: .*attention heads"):
        load({})


@pytest.mark.parametrize(("keys", "cache"), [("page_size: 16", "page=16"), ("fp8_cache: true", "fp8")])
def test_cache_keys_go_to_decode_and_the_dropout_to_training(load, no_transformers, keys, cache):
    workloads = load(GPT2 | {"attn_pdrop": 0.1}, keys)
    assert shapes(workloads, "decode") == {f"4x1:1024x12x64 {cache}"}
    assert shapes(workloads, "backward") == {"4x1024x12x64 causal dropout"}
    assert shapes(workloads) == {"4x1024x12x64 causal dropout", "4x1024x12x64 causal"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"n_head": 12,\n"n_embd": 768,\n}', "line 3: .*trailing comma"),
        ('{\n"architectures": ["A",\n]}', "line 2: .*trailing comma"),
        ('{\n// mine\n"n_head": 12}', "line 2: .*comments"),
        ('{\n"n_head": 12\n"n_embd": 768}', "line 3: .*not valid JSON"),
        ("[]", "not a JSON object"),
    ],
)
def test_a_broken_config_gets_its_line_and_cause(load, text, message):
    with pytest.raises(FlashtuneError, match=f"config.json.*{message}"):
        load(text)


@contextmanager
def hub(redirects):
    """Serves a config at /moved. Gives its address, and the Authorization header of each request for that path."""
    body, tokens = json.dumps({"n_head": 12, "n_embd": 768}).encode(), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            found = self.path == "/moved"
            self.send_response(200 if found else 307 if self.path in redirects else 404)
            self.send_header("Location" if self.path in redirects else "X-Unused", redirects.get(self.path, ""))
            self.send_header("ETag", '"abc"')
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("X-Linked-Size", str(len(body)))
            self.send_header("Content-Length", str(len(body) if found else 0))
            self.end_headers()
            if found:
                tokens.append(self.headers["Authorization"])
                self.wfile.write(body if self.command == "GET" else b"")

        do_GET = do_HEAD

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", tokens
        server.shutdown()


def tune_from_hub(endpoint, name, tmp_path):
    """In a new process, since huggingface_hub reads its variables as it is imported."""
    variables = {"HF_ENDPOINT": endpoint, "HF_TOKEN": "hf_test", "HF_HOME": str(tmp_path), "no_proxy": "*"}
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "TRANSFORMERS_"))}
    command = [sys.executable, "-m", "flashtune", "tune", "--dry-run", "--model", name]
    return subprocess.run(command, cwd=ROOT, env=inherited | variables, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("target", ["/moved", "{hub}/moved", "{elsewhere}/moved"])
def test_the_token_follows_a_redirect_within_the_hub_only(tmp_path, target):
    redirects = {}
    with hub(redirects) as (address, tokens), hub({}) as (elsewhere, tokens_elsewhere):
        elsewhere = elsewhere.replace("127.0.0.1", "localhost")  # a host is told apart by its name, not its port
        redirects["/org/gpt2/resolve/main/config.json"] = target.format(hub=address, elsewhere=elsewhere)
        result = tune_from_hub(address, "org/gpt2", tmp_path)
    assert "4x2048x12x64 causal" in result.stdout
    assert "Assumed: 4x2048x12x64 causal" in result.stderr
    expected = (set(), {None}) if "elsewhere" in target else ({"Bearer hf_test"}, set())
    assert (set(tokens), set(tokens_elsewhere)) == expected


def test_an_unknown_hub_name_says_what_to_check(tmp_path):
    with hub({}) as (address, _):
        result = tune_from_hub(address, "https://huggingface.co/org/absent", tmp_path)
    assert result.returncode == 1
    assert "404" in result.stderr and "check the name" in result.stderr


def test_a_step_takes_the_models_heads(load, no_transformers):
    problems = load(GPT2, "step: 1 x 512:512 + 7 x 1:900").problems
    assert [(one.pass_, one.batch, one.heads, one.causal) for one in problems] == [
        ("forward", 8, 12, True),
        ("decode", 7, 12, True),
    ]


def test_mla_trains_in_heads_and_decodes_its_latent(load, default_config):
    config = json.loads(default_config("deepseek_v3")) | {"num_hidden_layers": 1}
    assert set(map(str, load(config).problems)) == {
        "forward bf16 4x4096x128x192/128 causal",
        "backward bf16 4x4096x128x192/128 causal",
        "decode bf16 4x1:4096x128/1x576/512",
    }
    assert [str(one).split()[2] for one in load(config, "step: 8 x 2:4k").problems] == ["8x2:4096x128/1x576/512"]

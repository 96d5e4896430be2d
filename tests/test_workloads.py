"""flashtune.yaml as people type it, and model configs."""

import http.server
import json
import sys
import threading
import time

import pytest
from support import ROOT, problem

from flashtune.core.errors import FlashtuneError
from flashtune.workloads.file import choose_workloads, read_workloads
from flashtune.workloads.values import duration

CLEAN = """\
workloads:
  - name: llama
    passes: [forward]
    dtype: bfloat16
    batch: 4
    heads: 32
    kv_heads: 8
    head_dim: 128
    seq_len: [1024, 8192]
    causal: true
tune:
  budget: 5m
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "w.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_workloads(tmp_path / "w.yaml")

    return read


def test_lists_multiply_out(read):
    shape = {"batch": 4, "heads": 32, "kv_heads": 8, "dim": 128, "causal": True}
    assert read(CLEAN).problems == {problem("forward", queries=n, **shape): "llama" for n in (1024, 8192)}
    assert read(CLEAN).budget_s == 300


def test_the_example_and_a_released_file_open():
    assert len(read_workloads(ROOT / "flashtune.yaml").problems) == 16
    expected = (ROOT / "tests/data/workloads-1.txt").read_text().splitlines()
    assert list(map(str, read_workloads(ROOT / "tests/data/workloads-1.yaml").problems)) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "cp1252"])
def test_encodings_and_line_ends(read, encoding):
    assert read(("# größe\n" + CLEAN).replace("\n", "\r\n").encode(encoding)) == read(CLEAN)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("bfloat16", "BF16"),
        ("bfloat16", "torch.bfloat16"),
        ("8192", "8K"),
        ("8192", "8_192"),
        ("1024, 8192", "1024,8192"),
        ("true", "Yes"),
        ("batch: 4", "batch: '4'"),
        ("batch: 4", "Batch: [4.0]"),
        ("[forward]", "Forward"),
        ("kv_heads", "kv-heads"),
        ("5m", "300"),
        ("    heads: 32", "    <<: {heads: 32, batch: 9}"),
        ("workloads:", "---\nworkloads:"),
    ],
)
def test_other_spellings_mean_the_same(read, clean, typed):
    assert read(CLEAN.replace(clean, typed)) == read(CLEAN)


@pytest.mark.parametrize(
    ("clean", "typed", "message"),
    [
        ("seq_len", "seqlen", "line 9: unknown key 'seqlen'.*did you mean seq_len"),
        ("causal: true", "batch: 2", "line 10: batch is repeated from line 5"),
        ("kv_heads: 8", "kv_heads: 5", r"line 7: llama: heads \(32\) must be a multiple"),
        ("128", "1024", "line 8: .*at most 512"),
        ("8192", "8,192", "line 9: .*write 8192"),
        ("[1024, 8192]", "8,192", "line 9: .*write 8192"),
        ("[1024, 8192]", "8.192", "line 9: .*write 8192"),
        ("[1024, 8192]", "[]", "line 9: .*empty"),
        ("batch: 4", "batch: -4", "line 5: batch is '-4'"),
        ("true", "maybe", "line 10: .*true or false"),
        ("bfloat16", "int8", "line 4: .*float16, bfloat16, float32"),
        ("causal: true", "window: [128, 0]", "line 10: .*left: 1023"),
        ("    heads: 32\n", "", "line 2: .*needs heads"),
        ("    batch", "\tbatch", "line 5: .*tabs"),
        ("5m", "soon", "line 12: .*90s"),
        (CLEAN, "", "line 1: .*empty"),
    ],
)
def test_a_fault_gets_its_line_and_a_fix(read, clean, typed, message):
    with pytest.raises(FlashtuneError, match=f"w.yaml, {message}"):
        read(CLEAN.replace(clean, typed))


MANY = str(list(range(1, 2000)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "#" * 2**20, "1 MiB"),
        ("workloads: " + "[" * 10**5, "8 levels"),
        (CLEAN.replace("batch: 4", f"batch: {MANY}").replace("[1024, 8192]", MANY), "10,000 problems"),
        ("workloads: &a {<<: *a}", "4 levels"),
    ],
    ids=["size", "nesting", "problems", "cycle"],
)
def test_limits_refuse_at_once(read, text, message):
    began = time.process_time()
    with pytest.raises(FlashtuneError, match=message):
        read(text)
    assert time.process_time() - began < 2


def test_durations():
    assert [duration(text) for text in ("90", "90s", "1.5 min", "1h30m")] == [90, 90, 90, 5400]


GPT2 = {"model_type": "gpt2", "n_head": 12, "n_embd": 768, "n_positions": 1024}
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
    ({"n_head": 71, "hidden_size": 4544, "multi_query": True}, "decode bf16 4x1:2048x71/1x64"),
    (
        {"num_attention_heads": 16, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
        "forward bf16 4x2048x16x192/128 causal",
    ),
]


@pytest.mark.parametrize(("config", "expected"), MODELS)
def test_model_configs(tmp_path, config, expected):
    (tmp_path / "config.json").write_text(json.dumps(config))
    for model in (tmp_path, tmp_path / "config.json"):
        assert expected in map(str, choose_workloads(None, [str(model)], False).problems)


def test_a_workload_overrides_its_model(read, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT2))
    found = read("workloads:\n- {model: ., batch: [8, 32], passes: decode}").problems
    assert list(map(str, found)) == ["decode bf16 8x1:1024x12x64", "decode bf16 32x1:1024x12x64"]
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FlashtuneError, match=r"line 2: .*attention heads"):
        read("workloads:\n- model: config.json")


def test_a_hub_name_is_fetched(monkeypatch):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/org/gpt2/resolve/main/config.json" else 404)
            self.end_headers()
            self.wfile.write(json.dumps(GPT2).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setitem(sys.modules, "huggingface_hub", None)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert len(choose_workloads(None, ["org/gpt2"], False).problems) == 3
        with pytest.raises(FlashtuneError, match=r"404.*check the name"):
            choose_workloads(None, ["org/absent"], False)
        server.shutdown()

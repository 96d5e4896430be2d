"""flashtune.yaml as people type it."""

import sys

import pytest
from support import ROOT, problem

from flashtune.core.errors import FlashtuneError
from flashtune.workloads.file import read_workloads
from flashtune.workloads.values import duration
from flashtune.workloads.writer import workload_text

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
    ("name", "encoding"), [("xÜÅ", "utf-8"), ("苍哺懒极", "utf-8"), ("é", "utf-8"), ("Дизу", "utf-16-le")]
)
def test_a_name_keeps_its_letters(read, name, encoding):
    assert set(read(CLEAN.replace("llama", name).encode(encoding)).problems.values()) == {name}


@pytest.mark.parametrize(
    ("comment", "encoding"), [("モデル、設定。", "cp932"), ("Модель", "cp1251"), ("žluť", "cp1250")]
)
def test_a_comment_may_be_in_any_code_page(read, comment, encoding):
    for padding in ("", " "):
        assert read(f"# {comment}{padding}\n{CLEAN}".encode(encoding)) == read(CLEAN)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_that_is_mostly_digits_keeps_its_byte_order(read, encoding):
    text = CLEAN.replace("batch: 4", f"batch: {list(range(1, 99))}")
    assert read(text.encode(encoding)) == read(text)


def test_windows_1252_is_read_as_its_letters(read, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    text = CLEAN.replace("llama", "größe – l’été").replace("batch: 4", "batch:\xa04\n    model: modèle.json")
    (tmp_path / "modèle.json").write_bytes('{"n_head": 2, "n_embd": 128, "author": "José"}'.encode("cp1252"))
    workloads = read(text.encode("cp1252"))
    assert workloads.problems == read(text).problems and set(workloads.problems.values()) == {"größe – l’été"}


def test_another_code_page_is_never_misread_in_silence(read):
    assert "Windows-1252 was assumed" in read(CLEAN.replace("llama", "Модель").encode("cp1251")).notes[0]
    with pytest.raises(FlashtuneError, match=r"line 5: .*not UTF-8"):
        read(CLEAN.replace("batch: 4", "model: Модель.json").encode("cp1251"))
    with pytest.raises(FlashtuneError, match=r"line 5: .*\[a, b\]$"):
        read(CLEAN.replace("batch: 4", "batch: x"))


@pytest.mark.parametrize("blank", ["null", "~", ""])
def test_a_blank_key_keeps_its_merged_value_with_a_note(read, blank):
    merged = CLEAN.replace("batch: 4", "<<: {batch: 4, window: 64}\n    window: VALUE")
    workloads = read(merged.replace("VALUE", blank))
    assert {found.window for found in workloads.problems} == {(63, -1)}
    assert "line 6: a blank window keeps its value" in workloads.notes[0]
    assert read(merged.replace("VALUE", "none")) == read(CLEAN)


def test_of_several_merged_mappings_the_first_wins(read):
    assert read(CLEAN.replace("batch: 4", "<<: [{batch: 4}, {batch: 9, heads: 1}]")) == read(CLEAN)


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
        ("forward", "ｆｏｒｗａｒｄ"),
        (CLEAN, f"```yaml\n{CLEAN}```\n"),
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
        ("causal: true", "window: [256, 256]", "line 10: .*{left, right}"),
        ("causal: true", "window: [1k, 1024]", "line 10: .*{left, right}"),
        ("causal: true", "window: [255, -1]", "line 10: .*{left, right}"),
        ("causal: true", "window: (256, 256)", "line 10: .*{left, right}"),
        ("causal: true", "window: [[256, 256]]", "line 10: .*{left, right}"),
        ("batch: 4", "batch: 2000M", "line 5: .*limit of 1,048,576"),
        ("heads: 32", "heads: 1024M", "line 6: .*limit of 65,536"),
        ("passes: [forward]", "page_size: 16", "line 2: .*write `passes: decode`"),
        ("tune:", "tuning:", "line 11: unknown key 'tuning'.*did you mean tune"),
        ("    heads: 32\n", "", "line 2: .*needs heads"),
        ("    batch", "\tbatch", "line 5: .*tabs"),
        ("5m", "soon", "line 12: .*90s"),
        (CLEAN, '{"model_type": "gpt2"}', "line 1: .*--model"),
        (CLEAN, "", "line 1: .*empty"),
    ],
)
def test_a_fault_gets_its_line_and_a_fix(read, clean, typed, message):
    with pytest.raises(FlashtuneError, match=f"w.yaml, {message}"):
        read(CLEAN.replace(clean, typed))


MANY = str(list(range(1, 2000)))
ALIASED = CLEAN.replace("batch: 4", f"batch: &n [{'1,' * 150_000}]").replace(
    "tune:", "  - batch: *n\n" * 9000 + "tune:"
)
FANNED_OUT = "".join(f"l{n + 1}: &l{n + 1} {{<<: [*l{n}, *l{n}, *l{n}, *l{n}]}}\n" for n in range(3))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "#" * 2**20, "1 MiB"),
        ("workloads: " + "[" * 10**5, "8 levels"),
        (CLEAN.replace("batch: 4", f"batch: {MANY}").replace("[1024, 8192]", MANY), "10,000 problems"),
        ("workloads: &a {<<: *a}", "no anchor that ends above it"),
        (CLEAN.replace("llama", "a" * 500_000), "1,000 characters"),
        (ALIASED, "300,000 keys and values"),
        (f"l0: &l0 {{heads: 2}}\n{FANNED_OUT}workloads:\n" + "- <<: [*l3, *l3]\n" * 9000, "300,000 keys and values"),
        (f"workloads: [{'{},' * 100_000}]", "300,000 keys and values"),
        (CLEAN.replace("batch: 4", f"batch: [{'1,' * 10_001}]"), "10,000 problems"),
    ],
    ids=["size", "nesting", "problems", "cycle", "name", "aliases", "merges", "mappings", "repeats"],
)
def test_limits_refuse_at_once(read, text, message):
    with pytest.raises(FlashtuneError, match=message):
        read(text)


@pytest.mark.parametrize("holder", ["defaults: &d {batch: 4}", "x-common:\n  sizes: &d {batch: 4}"])
def test_a_top_level_key_may_only_hold_anchors(read, holder):
    assert read(f"{holder}\n" + CLEAN.replace("batch: 4", "<<: *d")) == read(CLEAN)
    assert "no alias uses it" in read(f"{holder}\n{CLEAN}").notes[0]
    with pytest.raises(FlashtuneError, match="line 1: unknown key"):
        read(holder.replace("&d", "") + f"\n{CLEAN}")


def test_two_windows_are_read_with_a_note(read):
    workloads = read(CLEAN.replace("causal: true", "window: [256, 128]"))
    assert {found.window for found in workloads.problems} == {(255, 255), (127, 127)}
    assert "line 10: read as two windows" in workloads.notes[0]
    assert not read(CLEAN.replace("causal: true", "window: [none, 128]")).notes
    pair = read(CLEAN.replace("causal: true", "window: {left: 256, right: 256}"))
    assert {found.window for found in pair.problems} == {(256, 256)}


def test_durations():
    assert [duration(text) for text in ("90", "90s", "1.5 min", "1h30m")] == [90, 90, 90, 5400]


def test_fp8_and_mla_read_back_the_same(read):
    (fp8, _), latent = read(CLEAN.replace("bfloat16", "FP8")).problems, problem("decode", 2, 1, 64, 16, 1, 576, 512)
    assert str(fp8) == "forward fp8 4x1024x32/8x128 causal" and fp8.fp8_cache
    assert list(read(workload_text("w", [fp8, latent])).problems) == [fp8, latent]
    with pytest.raises(FlashtuneError, match="dtype fp8 has no backward pass"):
        read(CLEAN.replace("bfloat16", "fp8").replace("forward", "backward"))
    with pytest.raises(FlashtuneError, match="or MLA's 576 and 512"):
        read(CLEAN.replace("128", "576\n    v_dim: 512").replace("bfloat16", "float32"))


STEP = "workloads:\n  - heads: 32\n    kv_heads: 8\n    head_dim: 128\n    causal: true\n    step: {}\n"


@pytest.mark.parametrize("text", ["1 x 2048:4096 + 63 x 1:4096", "2k:4K+63×1:4k", "1 * 2_048:4096  +  63X1:4096"])
def test_a_mixed_step_is_a_forward_and_a_decode_problem(read, text):
    shape = {"keys": 4096, "heads": 32, "kv_heads": 8, "dim": 128, "causal": True, "varlen": True, "page_size": 16}
    forward, decode = problems = list(read(STEP.format(text)).problems)
    assert forward == problem("forward", 64, 2048, step=((1, 2048, 4096), (63, 1, 4096)), **shape)
    assert decode == problem("decode", 63, 8, step=((63, 1, 4096),), **shape)
    assert forward.flops == pytest.approx(4 * 32 * 128 * (2048 * 3072 + 63 * 4096), rel=1e-3)
    assert list(read(workload_text("w", problems)).problems) == problems


def test_a_step_of_short_sequences_only_decodes(read):
    assert [one.pass_ for one in read(STEP.format("[32 x 4:4k, 8 x 1:32k]")).problems] == ["decode"] * 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("63 x 4096", "expected count x queries:keys"),
        ("1 x 9:9, 63 x 1:9", "expected count x queries:keys"),
        ("0 x 1:9", "expected a whole number"),
        ("2M x 1:9", "past the limit"),
        ("4 x 1:9\n    batch: 5", "must number batch"),
        ("4 x 1:9\n    page_size: none", "a step needs varlen and a page_size"),
        ("4 x 1:9\n    draft: true", "a draft is for decode"),
    ],
)
def test_a_bad_step_is_named(read, text, words):
    with pytest.raises(FlashtuneError, match=words):
        read(STEP.format(text))


FUNCTIONS = CLEAN.replace("    causal: true\n", "    mask_mod: [none, (query>=key)&(key<9)]\n    density: 25%\n")


def test_functions_are_formulas_that_read_back_the_same(read):
    problems = read(FUNCTIONS.replace("[1024, 8192]", "1024\n    score_mod: 't0: bfloat16; score+t0[head]'")).problems
    assert [(one.score_mod, one.mask_mod, one.block_size, one.density) for one in problems] == [
        ("t0: bfloat16; score + t0[head]", "", (0, 0), 1),
        ("t0: bfloat16; score + t0[head]", "(query >= key) & (key < 9)", (128, 128), 0.25),
    ]
    others = [problem(mask_mod="query >= key", block_size=size) for size in ((0, 0), (64, 32))]
    assert list(read(workload_text("w", [*problems, *others])).problems) == [*problems, *others]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("score_mod: q - k", "'q' is no part of a formula, whose names are score, batch, head, query, key"),
        ("score_mod: open('f')", "is no part of a formula"),
        ("mask_mod: query - key", "expected a bool"),
        ("mask_mod: score > 0", "it reads the score"),
        ("block_size: 64", "need a mask_mod"),
        ("mask_mod: query > key\n    block_size: big", "block_size is a number"),
        ("mask_mod: query > key\n    density: 2", "from 0 to 1"),
        ("mask_mod: query > key\n    causal: true", "cannot go with causal"),
    ],
)
def test_a_bad_function_is_named(read, line, words):
    with pytest.raises(FlashtuneError, match=words):
        read(CLEAN.replace("causal: true", line))

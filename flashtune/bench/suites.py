"""The built-in benchmark suites. docs/performance.md has their results."""

from dataclasses import replace
from itertools import pairwise, product
from typing import Any, NamedTuple

from ..core.problem import DERIVATIVE_PASSES, Problem, step_sizes
from ..formulas.text import parse, text_of
from ..measure.inputs import memory_needed


class Case(NamedTuple):
    problem: Problem
    lengths: tuple[int, ...] | None = None  # of each sequence, in a packed, padded or cached batch
    with_forward: bool = False  # time a backward pass together with its forward pass
    lead: tuple[int, int] | None = None  # a key, and by how many nats its scores lead
    bias: str = ""  # a dense mask: "learned" or "fixed", for each head; or a bool "triangle" for each sequence
    name: str = ""  # of its functions
    title: str = ""  # what it stands for, in words
    shuffled: bool = False  # a paged batch's sequences come in a random order
    interface: str = ""  # a key of `INTERFACES`, for another public function than the problem's usual one
    graphed: bool = False  # time a forward pass in a CUDA graph, as decoding always is

    @property
    def memory_needed(self) -> int:
        problem = self.problem
        if problem.varlen and self.lengths:  # a packed batch holds no padding
            problem = replace(problem, batch=1, queries=sum(self.lengths), keys=sum(self.lengths))
        return memory_needed(problem)

    @property
    def passes(self) -> tuple[str, ...]:
        """Those that are timed. A double backward needs a JVP, and its whole step a second backward pass."""
        own = self.problem.pass_
        if own == "double_backward":
            return own, "jvp", *("forward", "backward", "backward") * self.with_forward
        return own, *("forward",) * self.with_forward

    def __str__(self) -> str:
        uneven = " uneven" if self.lengths and self.problem.pass_ == "decode" else ""
        uneven += " shuffled" * self.shuffled
        lead = " key {} leads by {}".format(*self.lead) if self.lead else ""
        words = f"{'forward+' * self.with_forward}{self.problem}{uneven}{lead}", self.bias or self.name, self.interface
        return " ".join(filter(None, (*words, "in a graph" * self.graphed)))


def _problem(pass_: str, batch: int, length: int, heads: int, kv_heads: int, dim: int, **more: Any) -> Problem:
    queries, dtype = 1 if pass_ == "decode" else length, more.pop("dtype", "bfloat16")
    return Problem(pass_, dtype, batch, heads, kv_heads, queries, length, dim, dim, **more)


def _sweep(pass_: str) -> list[Case]:
    """The FlashAttention papers' setting: 16,384 tokens a batch, and a hidden size of 2,048."""
    return [
        Case(_problem(pass_, 16384 // length, length, 2048 // dim, 2048 // dim, dim, causal=causal))
        for dim, causal, length in product((64, 128), (False, True), (1024, 4096, 16384))
    ]


def _features() -> list[Case]:
    base = _problem("backward", 4, 4096, 32, 8, 128, causal=True)
    packed = tuple(end - start for start, end in pairwise((0, 300, 2500, 4096, 8192, 8300, 9000, 12288, 13000, 16384)))
    cases = [
        Case(replace(base, dropout=0.1), title="dropout 0.1"),
        Case(replace(base, window=(1023, -1)), title="window of 1,024 keys"),
        Case(replace(base, softcap=30.0), title="softcap 30"),
        Case(replace(base, mask="keys"), (4096, 2048, 1024, 512), title="key padding to 4,096, 2,048, 1,024 and 512"),
        Case(replace(base, varlen=True, batch=len(packed)), packed, title="nine packed sequences of 108 to 4,096"),
    ]
    return [case._replace(with_forward=True) for case in cases]


def _custom() -> list[Case]:
    near = "(abs(query // 128 - key // 128) <= 6) & (abs(query % 128 - key % 128) <= 6)"
    looked_up = "t0: bool; t0[query // 128, key // 128] | (query // 128 == key // 128)"
    table = "t0: float32; score + t0[head, minimum(maximum(query - key, -128), 128) + 128]"
    patterns: dict[str, dict[str, Any]] = {
        "prefix-LM": {"mask_mod": "(key < 1024) | (query >= key)"},
        "sinks and window": {"mask_mod": "(query >= key) & ((key < 64) | (query - key < 1024))"},
        "2-d neighbourhood": {"mask_mod": near},
        "random blocks": {"mask_mod": looked_up, "density": 0.2},
        "causal with a table of distances": {"mask_mod": "query >= key", "score_mod": table},
    }
    base = _problem("backward", 2, 8192, 16, 16, 128, block_size=(128, 128))
    return [Case(replace(base, **as_traced(given)), with_forward=True, name=name) for name, given in patterns.items()]


def as_traced(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: text_of(parse(value))[0] if isinstance(value, str) else value for name, value in fields.items()}


def _bias() -> list[Case]:
    shapes = [
        ((32, 512, 12, 12, 64), "learned", "T5's learned bias"),
        ((256, 384, 8, 8, 32), "learned", "AlphaFold's pair bias"),
        ((1024, 144, 6, 6, 32), "learned", "Swin's learned bias"),
        ((4, 4096, 16, 16, 128), "fixed", "a fixed bias"),
        ((4, 4096, 16, 16, 128), "triangle", "a bool triangle"),
    ]
    return [
        Case(_problem("backward", *shape, mask="dense"), with_forward=True, bias=bias, title=title)
        for shape, bias, title in shapes
    ]


def _both_passes(*titled: tuple[str, Problem]) -> list[Case]:
    passes = "forward", "backward"
    return [Case(replace(problem, pass_=pass_), title=title) for title, problem in titled for pass_ in passes]


def _wide() -> list[Case]:
    gemma, autoencoder = _problem("forward", 1, 8192, 8, 2, 512, causal=True), _problem("forward", 2, 16384, 1, 1, 512)
    return _both_passes(("Gemma 4", gemma), ("an image autoencoder", autoencoder))


def _models() -> list[Case]:
    return _both_passes(
        ("GPT-2", _problem("forward", 16, 1024, 12, 12, 64, causal=True, dtype="float16")),
        ("ViT-B/16", _problem("forward", 128, 197, 12, 12, 64)),
        ("Whisper large, encoder", _problem("forward", 8, 1500, 20, 20, 64, dtype="float16")),
        ("Phi-2", _problem("forward", 4, 2048, 32, 32, 80, causal=True, dtype="float16")),
        ("Phi-3-mini", _problem("forward", 2, 4096, 32, 32, 96, causal=True)),
        ("Llama 3 8B", _problem("forward", 2, 8192, 32, 8, 128, causal=True)),
        ("Qwen2.5 7B, a quarter of its heads", _problem("forward", 1, 30000, 7, 1, 128, causal=True)),
        ("Gemma 3 4B", _problem("forward", 2, 4096, 8, 4, 256, causal=True)),
    )


def _gaps() -> list[Case]:
    """Everyday shapes that are hard on the kernels: narrow windows, too few tiles, lengths just past a tile."""
    chunk = replace(_problem("forward", 1, 32768, 8, 1, 128, causal=True), queries=256)
    decodes = (200, 1500, 8, 1, 128), (128, 512, 32, 8, 128), (8, 4096, 32, 8, 64)
    return [
        Case(_problem("backward", 8, 4096, 12, 12, 64, window=(64, 64)), with_forward=True, title="ModernBERT"),
        Case(chunk, title="a short chunk over a long context"),
        *(case for case in _bias() if case.bias == "learned" and case.problem.head_dim == 32),
        Case(_problem("backward", 16, 1024, 8, 8, 160), title="Stable Diffusion's widest heads"),
        Case(_problem("forward", 1, 256, 32, 8, 128, causal=True), title="a short prompt", graphed=True),
        Case(_problem("backward", 64, 257, 16, 16, 64), with_forward=True, title="ViT-L/14"),
        *(Case(_problem("decode", *shape), title="a small decode") for shape in decodes),
    ]


def _deterministic() -> list[Case]:
    problems = [
        _problem("backward", 4, 4096, 32, 8, 128, causal=True),
        _problem("backward", 1, 16384, 16, 16, 128),
        _problem("backward", 4, 4096, 32, 32, 64, causal=True),
    ]
    return [Case(replace(problem, deterministic=True)) for problem in problems]


def _dims() -> list[Case]:
    """Head dims and lengths that fill the usual tiles badly."""
    return _both_passes(
        ("MLA in training", replace(_problem("forward", 2, 4096, 32, 32, 192, causal=True), v_dim=128)),
        ("DiT", _problem("forward", 8, 4096, 16, 16, 72)),
        ("", _problem("forward", 16, 2048, 16, 16, 32)),
        ("cross-attention", replace(_problem("forward", 16, 4096, 10, 10, 64), keys=77)),
        ("Swin", _problem("forward", 4096, 49, 6, 6, 32)),
    )


def _older() -> list[Case]:
    """For cards before Hopper, where FlashAttention-2 is the kernel to beat."""
    shapes = (64, True), (128, False), (128, True)
    problems = (_problem("forward", 4, 4096, 2048 // d, 2048 // d, d, causal=causal) for d, causal in shapes)
    return _both_passes(*(("", problem) for problem in problems))


def _fp32() -> list[Case]:
    shapes = (8, 1024, 12, 12, 64), (2, 2048, 16, 16, 128)
    return [Case(_problem("backward", *shape, dtype="float32"), with_forward=True) for shape in shapes]


def _derivatives() -> list[Case]:
    """A JVP, and the whole step of a loss with a gradient penalty."""
    return [
        Case(_problem(pass_, 4, 4096, 2048 // dim, 2048 // dim, dim, causal=causal), with_forward=pass_ != "jvp")
        for pass_, dim, causal in product(DERIVATIVE_PASSES, (128, 64), (False, True))
    ]


def _peaks() -> list[Case]:
    """Plain scores, a sink on the first token, and a peak that forces the online-softmax fallback."""
    return [
        Case(_problem("forward", 4, 4096, 2048 // dim, 2048 // dim, dim, causal=True, dtype=dtype), lead=lead)
        for dtype, dim, lead in product(("bfloat16", "float16"), (64, 128), (None, (0, 20), (200, 100)))
    ]


def _decode() -> list[Case]:
    shapes = [
        (1, 4096, 32, 8),
        (1, 32768, 32, 8),
        (1, 131072, 32, 8),
        (8, 8192, 32, 8),
        (64, 2048, 32, 8),
        (4, 32768, 16, 1),
        (16, 4096, 32, 32),
    ]
    return [Case(_problem("decode", *shape, 128)) for shape in shapes]


def _caches() -> list[Case]:
    base, uneven = _problem("decode", 8, 8192, 32, 8, 128), (65536, *[1024] * 31)
    return [
        Case(base, title="batch 8 × 8k, contiguous"),
        Case(replace(base, page_size=16), title="the same in shuffled pages of 16"),
        Case(replace(base, fp8_cache=True), title="the same in FP8"),
        Case(replace(base, batch=32, keys=sum(uneven) // 32), title="batch 32 × 3,040"),
        Case(replace(base, batch=32, keys=max(uneven)), uneven, title="the same bytes as 1 × 64k and 31 × 1k"),
    ]


def _step(*kinds: tuple[int, int, int], **changes: Any) -> Problem:
    base = _problem("forward", 1, 1, 32, 8, 128, causal=True, varlen=True, page_size=16)
    return replace(base, step=kinds, **step_sizes(kinds) | changes).as_dispatched()  # type: ignore[arg-type]


def _serving() -> list[Case]:
    prefill = 2, 2048, 8192
    steps = {
        "a chunk of 2,048 and 63 decodes, all over 4k": _step((1, 2048, 4096), (63, 1, 4096)),
        "a chunk of 256 over 1k, and 7 decodes over 32k": _step((1, 256, 1024), (7, 1, 32768)),
        "32 drafts of 4 tokens over 4k": _step((32, 4, 4096)),
        "32 decodes over 4k, pages of 1": _step((32, 1, 4096), page_size=1),
        "2 chunks of 2,048 over 8k, pages of 1": _step(prefill, page_size=1),
        "2 chunks of 2,048 over 8k, window of 1,024": _step(prefill, window=(1023, -1)),
    }
    ragged = _step((1, 700, 700), (1, 90, 5000), (20, 1, 300), (20, 3, 9000), heads=28, kv_heads=4, page_size=32)
    mixed = Case(ragged, title="2 chunks, 20 decodes and 20 drafts in any order, 28/4 heads", shuffled=True)
    return [*(Case(problem, title=title) for title, problem in steps.items()), mixed]


def _prefix() -> list[Case]:
    """Groups of samples that decode after one prompt each, as in RL rollouts."""
    return [
        Case(
            _step((groups * samples, 1, shared + own), shared=((samples, shared),)),
            title=f"{groups} × {samples} samples, {shared:,} shared and {own:,} own keys",
        )
        for groups, samples, shared, own in ((4, 16, 8192, 256), (1, 64, 4096, 512), (32, 8, 1024, 1024))
    ]


def _mla() -> list[Case]:
    base = replace(_problem("decode", 64, 4096, 1, 1, 576, page_size=64), v_dim=512)
    return [Case(replace(base, heads=heads)) for heads in (16, 128)] + [
        Case(replace(base, batch=9, keys=12800, heads=64))
    ]


def _fp8() -> list[Case]:
    fp8 = {"fp8_cache": True, "fp8_queries": True}
    shapes = [(16, 128, False), (16, 128, True), (8, 256, False)]
    return [
        Case(_problem("forward", 2, 8192, heads, heads, dim, causal=causal, **fp8)) for heads, dim, causal in shapes
    ]


def _topk(overlap: float = 0.0) -> list[Case]:
    """Each query names 2,048 keys, at random but for the `overlap` with its neighbours."""
    named = {"causal": True, "overlap": overlap}
    latent = replace(_problem("forward", 1, 8192, 1, 1, 576, topk=2048, k_is_v=True, **named), v_dim=512)
    lengths = {"8k": latent, "the last 4k of 32k": replace(latent, queries=4096, keys=32768)}
    titled = [(f"MLA, {name}, {n} heads", replace(one, heads=n)) for name, one in lengths.items() for n in (64, 8)]
    qwen = _problem("forward", 1, 16384, 24, 2, 256, topk=512, topk_block=4, **named)
    minimax = _problem("forward", 1, 16384, 64, 4, 128, topk=16, topk_block=128, topk_per_head=True, **named)
    step = replace(latent, batch=64, queries=1, keys=32768)
    decoding = [Case(replace(step, heads=n), title=f"MLA, decoding, {n} heads") for n in (64, 8) if not overlap]
    return _both_passes(*titled, ("Qwen4", qwen), ("MiniMax M3", minimax)) + decoding


def _indexer() -> list[Case]:
    problem = _problem("forward", 1, 16384, 64, 1, 128, causal=True, topk=2048, indexer=True, k_is_v=True)
    return [Case(problem, title="DeepSeek V3.2's, 16k")]


SUITES = {
    "forward": _sweep("forward"),
    "backward": _sweep("backward"),
    "deterministic": _deterministic(),
    "dims": _dims(),
    "wide": _wide(),
    "older": _older(),
    "fp32": _fp32(),
    "features": _features(),
    "custom": _custom(),
    "bias": _bias(),
    "models": _models(),
    "gaps": _gaps(),
    "derivatives": _derivatives(),
    "peaks": _peaks(),
    "decode": _decode(),
    "caches": _caches(),
    "serving": _serving(),
    "prefix": _prefix(),
    "mla": _mla(),
    "fp8": _fp8(),
    "topk": _topk(),
    "topk-overlap": _topk(overlap=0.9),
    "indexer": _indexer(),
}

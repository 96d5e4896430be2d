"""Suite `sweep`: seeded random problems, from the ranges that real models use.

Each kind of workload has a function that draws one. The kinds take turns, so every seed has the same mix of them.
"""

from collections.abc import Callable
from dataclasses import replace
from math import exp, log
from random import Random
from typing import Any

from ..core.problem import LATENT_DIMS, Problem, step_sizes
from .suites import Case, as_traced

Heads = tuple[int, int, int]  # query heads, KV heads and the head dim

# Llama, Mistral, Qwen, Gemma, Phi, GLM, gpt-oss, Falcon, GPT-2 and their like.
_DECODERS: list[Heads] = [
    *((heads, 8, 128) for heads in (16, 24, 32, 32, 40, 64, 96)),
    *((heads, kv_heads, 128) for heads, kv_heads in ((12, 2), (28, 4), (32, 2), (32, 4), (64, 4), (32, 16))),
    *((heads, heads, dim) for heads, dim in ((12, 64), (20, 64), (32, 80), (32, 96), (16, 128), (32, 128))),
    *((heads, kv_heads, 64) for heads, kv_heads in ((9, 3), (14, 2), (32, 4), (32, 8), (64, 8), (71, 1))),
    *((heads, kv_heads, 256) for heads, kv_heads in ((4, 1), (8, 4), (16, 2), (16, 8))),
]
_ENCODERS: list[Heads] = [(heads, heads, dim) for heads, dim in ((12, 32), (8, 64), (12, 64), (16, 64), (20, 64))]
_VISION: list[Heads] = [(6, 6, 64), (12, 12, 64), (16, 16, 64), (24, 24, 64), *((16, 16, d) for d in (72, 80, 88, 104))]
_DIFFUSION: list[Heads] = [
    *((8, 8, dim) for dim in (40, 80, 160)),
    *((heads, heads, dim) for heads, dim in ((10, 64), (20, 64), (24, 64), (16, 72), (12, 128), (24, 128), (40, 128))),
]
_SDPA = ("sdpa", "sdpa-heads-first")
_MOST_SCORES = 2**32  # which the reference computes one by one
_MOST_BYTES = 2**32


def _between(random: Random, low: int, high: int) -> int:
    """Each octave is as likely as any other."""
    return round(exp(random.uniform(log(low), log(high))))


def _size(random: Random, low: int, high: int) -> int:
    """A power of two half the time, as in a training run; otherwise any number, as in real traffic."""
    size = _between(random, low, high)
    return size if random.random() < 0.5 else min(max(2 ** round(log(size, 2)), low), high)


def _maybe(random: Random, chance: float, **features: Any) -> dict[str, Any]:
    return features if random.random() < chance else {}


def _problem(random: Random, pass_: str, batch: int, queries: int, keys: int, heads: Heads, **more: Any) -> Problem:
    dtype = more.pop("dtype", "float16" if random.random() < 0.25 else "bfloat16")
    return Problem(pass_, dtype, batch, heads[0], heads[1], queries, keys, heads[2], heads[2], **more)


def _training_or_inference(random: Random) -> str:
    return random.choice(("backward", "forward"))


def _decoder_heads(random: Random) -> Heads:
    """A model's, or one rank's share of them under tensor parallelism."""
    heads, kv_heads, dim = random.choice(_DECODERS)
    ranks = random.choice([n for n in (1, 1, 1, 2, 4, 8) if heads % n == 0 and (kv_heads % n == 0 or n > kv_heads)])
    return heads // ranks, max(kv_heads // ranks, 1), dim


def _decoder_features(random: Random) -> dict[str, Any]:
    window = {"window": (random.choice((128, 512, 1024, 2048, 4096)) - 1, -1)}
    variants: list[dict[str, Any]] = [{}, window, {"softcap": 50.0}, {"alibi": True}, {"sinks": True}]
    variants += [window | {"softcap": 50.0}, {"window": (127, -1), "sinks": True}]
    return {"causal": True} | random.choices(variants, (24, 6, 1, 1, 1, 1, 1))[0]


def _documents(random: Random, tokens: int, longest: int) -> tuple[int, ...]:
    """Lengths that fill a packed batch."""
    lengths: list[int] = []
    while left := tokens - sum(lengths):
        lengths.append(min(_between(random, max(longest // 32, 8), longest), left))
    return tuple(lengths)


def _padded(random: Random, batch: int, longest: int) -> tuple[int, ...]:
    return longest, *(_between(random, max(longest // 8, 1), longest) for _ in range(batch - 1))


def _through_any(random: Random, problem: Problem, lengths: tuple[int, ...] | None = None) -> Case:
    """Chooses among the public functions that can pose the problem."""
    interfaces = [""]
    if problem.head_dim == problem.v_dim and problem.mask == "none" and not problem.fp8_cache:
        is_self_attention = problem.group == 1 and problem.queries == problem.keys
        interfaces += ["kvpacked", *["qkvpacked"] * 2 * is_self_attention]
    is_top_left = not problem.causal or problem.queries == problem.keys
    if is_top_left and set(problem.features) <= {"causal", "dropout", "key-mask", "dense-mask"}:
        interfaces += _SDPA
    return Case(problem, lengths, problem.pass_ == "backward", interface=random.choice(interfaces))


def _packed(random: Random, pass_: str, longest: int, heads: Heads, **features: Any) -> Case:
    lengths = _documents(random, _size(random, 4096, 16384), longest)
    problem = _problem(random, pass_, len(lengths), max(lengths), max(lengths), heads, varlen=True, **features)
    return _through_any(random, problem, lengths)


def _pretraining(random: Random) -> Case:
    length, heads = _size(random, 512, 32768), _decoder_heads(random)
    features = _decoder_features(random) | _maybe(random, 0.1, dropout=0.1) | _maybe(random, 0.1, deterministic=True)
    batch = max(_size(random, 4096, 32768) // length, 1)
    problem = _problem(random, "backward", batch, length, length, heads, **features)
    if problem.head_dim == 128 and problem.group == 1:  # MLA, with its latent expanded
        problem = replace(problem, **_maybe(random, 0.4, head_dim=192))
    return _through_any(random, problem)


def _fine_tuning(random: Random) -> Case:
    longest, heads = _size(random, 512, 8192), _decoder_heads(random)
    if random.random() < 0.75:
        return _packed(random, "backward", longest, heads, **_decoder_features(random))
    batch = _size(random, 2, 16)
    problem = _problem(random, "backward", batch, longest, longest, heads, causal=True, mask="keys")
    return _through_any(random, problem, _padded(random, batch, longest))


def _prefill(random: Random) -> Case:
    """A whole prompt, or a chunk at the end of one."""
    keys, features = _size(random, 128, 65536), _decoder_features(random)
    queries = keys if random.random() < 0.6 else min(_size(random, 128, 4096), keys)
    if len(features) == 1:
        features |= _maybe(random, 0.15, fp8_cache=True, fp8_queries=True, dtype="bfloat16")
    batch = random.choice((1, 1, 1, 2, 4, 8))
    return _through_any(random, _problem(random, "forward", batch, queries, keys, _decoder_heads(random), **features))


def _text_encoder(random: Random) -> Case:
    pass_, length, heads = _training_or_inference(random), _size(random, 64, 8192), random.choice(_ENCODERS)
    reach = random.choice((64, 128, 256))
    features = _maybe(random, 0.3 * (length > 4 * reach), window=(reach, reach))
    features |= _maybe(random, 0.4 * (pass_ == "backward"), dropout=0.1)
    if random.random() < 0.35:
        return _packed(random, pass_, length, heads, **features)
    batch = max(_size(random, 4096, 65536) // length, 1)
    features |= _maybe(random, 0.6, mask="keys") | _maybe(random, 0.15, dtype="float32")
    problem = _problem(random, pass_, batch, length, length, heads, **features)
    return _through_any(random, problem, _padded(random, batch, length) if "mask" in features else None)


def _vision(random: Random) -> Case:
    """A square of patches, with a class token and registers or without; or images of many sizes in one batch."""
    pass_, heads = _training_or_inference(random), random.choice(_VISION)
    if random.random() < 0.15:
        return _packed(random, pass_, _size(random, 256, 8192), heads)
    length = random.choice((7, 14, 14, 16, 16, 24, 27, 32, 37, 64)) ** 2 + random.choice((0, 1, 1, 5))
    return _through_any(random, _problem(random, pass_, _size(random, 4, 256), length, length, heads))


def _diffusion(random: Random) -> Case:
    """An image's latent, alone or joined with its prompt; or the frames of a video."""
    side, heads = random.choice((16, 32, 32, 48, 64, 64, 96)), random.choice(_DIFFUSION)
    length = (
        side * side + random.choice((0, 0, 77, 333, 512)) if random.random() < 0.8 else _between(random, 8192, 32768)
    )
    pass_, batch = _training_or_inference(random), _size(random, 1, 16)
    return _through_any(random, _problem(random, pass_, batch, length, length, heads))


def _cross_attention(random: Random) -> Case:
    """An image over its prompt, or a transcript over its audio."""
    queries, keys, heads = _size(random, 1024, 32768), random.choice((77, 120, 256, 512)), random.choice(_DIFFUSION)
    if random.random() < 0.3:
        queries, keys, heads = _size(random, 32, 448), random.choice((512, 1500)), random.choice(_ENCODERS)
    pass_, batch, mask = _training_or_inference(random), _size(random, 1, 32), _maybe(random, 0.3, mask="keys")
    problem = _problem(random, pass_, batch, queries, keys, heads, **mask)
    return _through_any(random, problem, _padded(random, batch, keys) if mask else None)


def _dense_bias(random: Random) -> Case:
    """Swin's windows, AlphaFold's rows, T5's distances, or a mask that a library has written out."""
    batch, length, heads, dim, bias = random.choice(
        [
            (_size(random, 128, 4096), random.choice((49, 64, 144, 256)), random.choice((3, 6, 12)), 32, "learned"),
            (_size(random, 64, 512), _size(random, 128, 768), random.choice((4, 8)), 32, "learned"),
            (_size(random, 4, 64), _size(random, 128, 2048), random.choice((8, 12, 16)), 64, "learned"),
            (_size(random, 1, 8), _size(random, 512, 4096), 32, 128, random.choice(("fixed", "triangle"))),
        ]
    )
    pass_ = "backward" if random.random() < 0.7 else "forward"
    problem = _problem(random, pass_, batch, length, length, (heads, heads, dim), mask="dense")
    return _through_any(random, problem)._replace(bias="fixed" if (pass_, bias) == ("forward", "learned") else bias)


def _flex(random: Random) -> Case:
    length, span, side = _size(random, 1024, 16384), _size(random, 128, 1024), random.choice((32, 64))
    causal, rows, columns = "(query >= key)", f"query // {side} - key // {side}", f"query % {side} - key % {side}"
    patterns = {
        "documents": {"mask_mod": f"t0: int64; {causal} & (t0[query] == t0[key])"},
        "prefix-LM": {"mask_mod": f"(key < {span}) | {causal}"},
        "sinks and window": {"mask_mod": f"{causal} & ((key < 4) | (query - key < {span}))"},
        "chunks": {"mask_mod": f"{causal} & (query // {span} == key // {span})"},
        "2-d neighbourhood": {"mask_mod": f"(abs({rows}) <= 6) & (abs({columns}) <= 6)"},
        "softcap": {"mask_mod": causal, "score_mod": "tanh(score / 30.0) * 30.0"},
        "ALiBi": {"mask_mod": causal, "score_mod": "t0: float32; score + t0[head] * (key - query) / 64.0"},
    }
    name, pass_ = random.choice(list(patterns)), "backward" if random.random() < 0.7 else "forward"
    batch, fields = max(_size(random, 4096, 32768) // length, 1), as_traced(patterns[name])
    problem = _problem(random, pass_, batch, length, length, _decoder_heads(random), block_size=(128, 128), **fields)
    return Case(problem, with_forward=pass_ == "backward", name=name)


def _decoding(random: Random) -> Case:
    """One token or a short draft, over an engine's cache or over the growing tensors of a `generate` loop."""
    batch, keys, heads = _size(random, 1, 256), _size(random, 256, 131072), _decoder_heads(random)
    if random.random() < 0.2:
        return Case(_problem(random, "decode", batch, 1, keys, heads), interface="sdpa-heads-first")
    queries, features = random.choice((1, 1, 1, 1, 2, 4, 8)), _decoder_features(random)
    features |= _maybe(random, 0.6, page_size=random.choice((1, 16, 16, 64, 256))) | _maybe(random, 0.1, fp8_cache=True)
    problem = _problem(random, "decode", batch, queries, keys, heads, **features).as_dispatched()
    return Case(problem, _padded(random, batch, keys) if batch > 1 and random.random() < 0.5 else None)


def _serving_step(random: Random) -> Case:
    """A chunk or two of prompts, beside sequences that decode."""
    chunks = [_size(random, 64, 4096) for _ in range(random.choice((1, 1, 2)))]
    step = [(1, chunk, chunk + random.choice((0, _between(random, 256, 16384)))) for chunk in chunks]
    step += [(_between(random, 1, 48), 1, _between(random, 256, 16384)) for _ in range(random.choice((0, 1, 2, 3)))]
    features = _decoder_features(random) | {"varlen": True, "page_size": random.choice((1, 16, 16, 32, 64))}
    problem = _problem(random, "forward", 1, 1, 1, _decoder_heads(random), step=tuple(step), **features)
    problem = replace(problem, **step_sizes(problem.step)).as_dispatched()  # type: ignore[arg-type]
    return Case(problem, shuffled=problem.batch > 1 and random.random() < 0.5)


def _mla_decoding(random: Random) -> Case:
    batch, keys, heads = _size(random, 1, 128), _size(random, 1024, 32768), random.choice((16, 32, 64, 128))
    features = {"causal": True, "page_size": 64, "dtype": "bfloat16"}
    problem = _problem(random, "decode", batch, random.choice((1, 1, 2)), keys, (heads, 1, LATENT_DIMS[0]), **features)
    lengths = _padded(random, batch, keys) if batch > 1 and random.random() < 0.5 else None
    return Case(replace(problem, v_dim=LATENT_DIMS[1]).as_dispatched(), lengths)


# Each kind of workload, with its share of every 20 problems.
KINDS: dict[str, tuple[Callable[[Random], Case], int]] = {
    "pretraining": (_pretraining, 3),
    "decoding": (_decoding, 3),
    "fine-tuning": (_fine_tuning, 2),
    "prefill": (_prefill, 2),
    "text encoder": (_text_encoder, 2),
    "vision": (_vision, 2),
    "diffusion": (_diffusion, 1),
    "cross-attention": (_cross_attention, 1),
    "dense bias": (_dense_bias, 1),
    "flex": (_flex, 1),
    "serving step": (_serving_step, 1),
    "MLA decoding": (_mla_decoding, 1),
}
_TURNS = [kind for turn in range(3) for kind, (_, share) in KINDS.items() if share > turn]


def _is_affordable(case: Case) -> bool:
    problem = case.problem
    pairs = problem.lengths or [(problem.queries, problem.keys)] * problem.batch
    if problem.varlen and case.lengths:
        pairs = [(length, length) for length in case.lengths]
    scores = problem.heads * sum(queries * keys for queries, keys in pairs)
    return scores <= _MOST_SCORES and case.memory_needed <= _MOST_BYTES


def draw(seed: int, number: int) -> Case:
    """A problem depends on its seed and its number alone, so a longer sweep begins with a shorter one."""
    random, kind = Random(f"{seed}/{number}"), _TURNS[number % len(_TURNS)]
    while not _is_affordable(case := KINDS[kind][0](random)):
        pass
    return case._replace(title=f"{number}: {kind}")


def sweep(seed: int, count: int) -> list[Case]:
    return [draw(seed, number) for number in range(count)]

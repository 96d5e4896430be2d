"""What a model's config.json says of its attention calls, where the model itself cannot be run."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ..core.problem import Problem

Config = dict[str, Any]

BATCH = 4
PATCHES_A_SIDE = 32  # for a model that takes images of any size
_MAX_LENGTH = 4096
_TEXT_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")
_HEADS = (
    "num_attention_heads",
    "n_head",
    "n_heads",
    "num_heads",
    "decoder_attention_heads",
    "attention_heads",
    "heads",
)
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "kv_n_heads", "multi_query_group_num")
_WIDTH = ("qkv_hidden_size", "hidden_size", "n_embd", "n_embed", "d_model", "dim", "embed_dim", "width")
_LENGTH = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")
_DROPOUT = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob", "dropout_rate")
_OTHER_PARTS = re.compile(
    r"^(vision|visual|vit|audio|speech|sound|video|talker)(_(encoder|tower|model))?(_config)?$|^encoder$"
)
_ENCODERS = re.compile(
    r"bert(?!-decoder)|electra|mpnet|longformer|layoutlm|siglip|big_bird$|^(vit|deit|beit|dinov\d|esm|m?t5|xlm|xlnet|wav2vec2)"
)
# Keys that may hold a value for each layer, and the key that such a value stands for.
_PER_LAYER_LISTS = dict.fromkeys((_HEADS[0], "num_query_heads", "num_attention_heads_per_layer"), _HEADS[0])
_PER_LAYER_LISTS |= dict.fromkeys((*_KV_HEADS, "num_key_value_heads_per_layer"), _KV_HEADS[0])
# A nested config leaves out whatever equals its class's default.
_CLASS_DEFAULTS: dict[str, Config] = {
    "llama": {"num_attention_heads": 32, "hidden_size": 4096},
    "mistral": {"num_attention_heads": 32, "hidden_size": 4096, "num_key_value_heads": 8},
    "gemma": {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256},
    "gemma2": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
    "gemma3_text": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
}


@dataclass
class ModelCalls:
    """A model's calls on a batch of `BATCH`. Those of `text` and `media` are forward passes in training."""

    text: list[Problem] = field(default_factory=list)  # whose queries are the text's tokens
    media: list[Problem] = field(default_factory=list)  # of vision towers and audio encoders
    decode: list[Problem] = field(default_factory=list)  # of one step of generation
    notes: list[str] = field(default_factory=list)  # what was assumed or left out

    def attends_to_media(self, problem: Problem) -> bool:
        """Whether a call of the text is cross-attention, whose keys do not grow with the text."""
        return bool(self.media) and all(problem.keys != text.queries for text in self.text)

    def assumed_decoding(self) -> list[Problem]:
        return [replace(problem, pass_="decode", queries=1, dropout=0.0) for problem in self.text or self.media]


def _amount(config: Config, *keys: str) -> float:
    """The first of these that is a positive number, even in quotes; or else 0."""
    for key in keys:
        with suppress(ValueError):
            if 0 < (value := float(str(config.get(key)))) < math.inf:
                return value
    return 0.0


def _number(config: Config, *keys: str) -> int:
    return int(_amount(config, *keys))


def _nested(config: Config, keys: tuple[str, ...]) -> list[Config]:
    return [config[key] for key in keys if isinstance(config.get(key), dict)]


def _text_config(config: Config) -> Config:
    for inner in _nested(config, _TEXT_CONFIGS):
        return _text_config({key: config[key] for key in ("dtype", "torch_dtype") if key in config} | inner)
    flat = _CLASS_DEFAULTS.get(str(config.get("model_type")), {}) | config
    for attention in _nested(config, ("attn_config",)):
        flat |= attention
    return flat


def model_dtype(config: Config) -> str:
    config = _text_config(config)
    return "float16" if config.get("dtype", config.get("torch_dtype")) == "float16" else "bfloat16"


def text_length(config: Config) -> int:
    longest = _number(_text_config(config), *_LENGTH) or 2048
    if longest % 128 == 2:  # RoBERTa and its kin reserve two positions
        longest = max(longest - 2, 2)
    return min(longest, _MAX_LENGTH)


def _patches(config: Config) -> int:
    """The tokens of an image; 0 if the config is not that of a vision tower, or does not fix them."""
    image, patch = _number(config, "image_size"), _number(config, "patch_size")
    has_class_token = "siglip" not in str(config.get("model_type"))
    return (image // patch) ** 2 + has_class_token if image and patch else 0


def _vision_layer(tower: Config) -> list[Problem]:
    """Kimi's keys have a prefix. In Qwen2-VL, `hidden_size` is the width of the text, and `embed_dim` the tower's."""
    tower = tower | {key.removeprefix("vt_"): value for key, value in tower.items()}
    tower |= {"hidden_size": tower["embed_dim"]} if _number(tower, "embed_dim") else {}
    takes_any_size = _number(tower, "patch_size") > 0
    return _layer(tower, _patches(tower) or takes_any_size * PATCHES_A_SIDE**2, causal=False)


def _layer(config: Config, length: int, causal: bool) -> list[Problem]:
    """A layer of full attention, or nothing if the config does not give its shape."""
    heads, kind = _number(config, *_HEADS), config.get("model_type")
    dim = _number(config, "head_dim", "d_kv", "kv_channels") or _number(config, *_WIDTH) // max(heads, 1)
    if unrotated := _number(config, "qk_nope_head_dim"):
        dim = unrotated + _number(config, "qk_rope_head_dim")
    multi_query = config.get("multi_query") is True and not config.get("new_decoder_architecture")
    kv_heads, v_dim = 1 if multi_query else _number(config, *_KV_HEADS) or heads, _number(config, "v_head_dim") or dim
    biased = _number(config, "relative_attention_num_buckets") or config.get("has_relative_attention_bias") is True
    problem = replace(
        Problem("forward", "bfloat16", BATCH, heads, kv_heads, length, length, dim, v_dim, causal),
        dropout=_amount(config, *_DROPOUT),
        softcap=_amount(config, "attn_logit_softcapping"),
        alibi=kind == "bloom" or config.get("alibi") is True,
        sinks=kind in ("gpt_oss", "deepseek_v4"),
        mask="dense" if biased else "none",
    )
    return [problem] if heads and dim and length else []


def _window(config: Config) -> tuple[int, int] | None:
    if isinstance(config.get("attention_window"), list):  # Longformer's, one for each layer
        config = config | {"attention_window": next(iter(config["attention_window"]), 0)}
    if width := _number(config, "local_attention", "attention_window"):
        return width // 2, width // 2
    size = _number(config, "sliding_window") if config.get("use_sliding_window") is not False else 0
    if "local" in str(config.get("attention_layers", config.get("attention_types"))):  # GPT-Neo's
        size = _number(config, "window_size")
    return (size - 1, size - 1) if size else None


def _per_layer(config: Config) -> list[Config]:
    """A config for each kind of layer, where they differ, as in Nemotron, DeciLM and OpenELM."""
    heads, kinds = _number(config, *_HEADS), []
    blocks = config.get("block_configs")
    for block in blocks if isinstance(blocks, list) else ():
        for own in _nested(block, ("attention",)) if isinstance(block, dict) else ():
            if not (own.get("no_op") or own.get("replace_with_linear")):
                group, window = _number(own, "n_heads_in_group"), _number(own, "window_length")
                kv_heads = heads // group if group else _number(own, *_KV_HEADS) or _number(config, *_KV_HEADS)
                kinds.append({_KV_HEADS[0]: kv_heads} | ({"sliding_window": window} if window else {}))
    lists = {key: config[name] for name, key in _PER_LAYER_LISTS.items() if isinstance(config.get(name), list)}
    kinds += [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=False)]
    return [config | kind for kind in {repr(kind): kind for kind in kinds}.values()] or [config]


def _text_layers(config: Config) -> list[Problem]:
    """The layers of full attention, then those with a sliding window."""
    kind, length, window = str(config.get("model_type")), text_length(config), _window(config)
    encodes = _ENCODERS.search(kind) or re.search(r"(ForMaskedLM|Encoder)\b", str(config.get("architectures")))
    causal = config.get("is_decoder") is True or not encodes
    if window is None:
        return _layer(config, length, causal)
    alternates = kind.startswith(("gemma", "cohere2", "gpt_neo", "modernbert"))
    types = str(config.get("layer_types") or ("full sliding" if alternates else "sliding"))
    # Gemma 4's layers of full attention have a shape of their own.
    renamed = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    full = config | {key: config[own] for key, own in renamed.items() if _number(config, own)}
    for per_layer in _nested(config, ("per_layer_config",)):
        full |= next(iter(_nested(per_layer, tuple(per_layer))), {})
    sliding = [replace(layer, window=window) for layer in _layer(config, length, causal)]
    return _layer(full, length, causal) + sliding * ("sliding" in types) if "full" in types else sliding


def in_latent_form(config: Config, problems: list[Problem]) -> list[Problem]:
    """Servers decode MLA against its one latent, where transformers expands that into heads."""
    text = _text_config(config)
    rank, rotated = _number(text, "kv_lora_rank"), _number(text, "qk_rope_head_dim")
    is_mla = [rank and one.head_dim == _number(text, "qk_nope_head_dim") + rotated for one in problems]
    latents = (replace(one, kv_heads=1, head_dim=rank + rotated, v_dim=rank) for one in problems)
    return [
        new if is_one and not new.refusal() else old for old, new, is_one in zip(problems, latents, is_mla, strict=True)
    ]


def _other_parts(config: Config) -> Iterator[tuple[str, Config]]:
    """The configs of towers and encoders, by name. They may lie beside the text's config at any depth."""
    for name, part in config.items():
        if isinstance(part, dict) and name in _TEXT_CONFIGS:
            yield from _other_parts(part)
        elif isinstance(part, dict) and part and _OTHER_PARTS.search(name):
            yield name, part


def assumed_calls(config: Config) -> ModelCalls:
    calls, text = ModelCalls(), _text_config(config)
    if _patches(text) and not _number(text, "vocab_size"):
        return ModelCalls(media=_layer(text, _patches(text), causal=False))
    calls.text = [layer for kind in _per_layer(text) for layer in _text_layers(kind)]
    for name, part in _other_parts(config):
        layers = _vision_layer(part) if name.startswith(("vis", "vit")) else []
        calls.media += layers
        if not layers:
            calls.notes.append(f"the attention in its {name} is left out, since config.json does not give its shape")
    if frames := _number(text, "max_source_positions"):  # Whisper's audio encoder, and cross-attention to it
        calls.media += _layer(text | {_HEADS[0]: _number(text, "encoder_attention_heads")}, frames, causal=False)
        calls.text += [replace(layer, keys=frames, causal=False) for layer in calls.text]
    if calls.text and calls.text[0].causal and "projection_dim" not in config:  # CLIP and its kin generate nothing
        calls.decode = calls.assumed_decoding()
    return calls

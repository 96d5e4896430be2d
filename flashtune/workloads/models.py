"""Takes a model's attention shapes from its Hugging Face config.json. None of the model's code is run."""

import json
import os
import re
import urllib.request
from pathlib import Path
from typing import Any

from ..core.errors import FlashtuneError, brief
from .expand import Settings
from .nodes import decode

_MOST_BYTES = 2**24
_NESTED = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "kv_n_heads", "multi_query_group_num")
_DROPOUT = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob", "dropout_rate")
_ENCODERS = re.compile(r"bert|electra|mpnet|^(vit|deit|beit|dinov\d|esm|t5|mt5|xlm|wav2vec2)")
# A nested config leaves out whatever equals its class's default.
_CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"num_attention_heads": 32, "hidden_size": 4096},
    "mistral": {"num_attention_heads": 32, "hidden_size": 4096, "num_key_value_heads": 8},
    "gemma": {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256},
    "gemma2": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
    "gemma3_text": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
}


def _download(name: str) -> bytes:
    """Through huggingface_hub where it is installed, for its cache and its login."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
        request = urllib.request.Request(f"{endpoint}/{name}/resolve/main/config.json")
        if token := os.environ.get("HF_TOKEN"):
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        with urllib.request.urlopen(request, timeout=20) as response:
            return response.read(_MOST_BYTES)
    return Path(hf_hub_download(name, "config.json")).read_bytes()


def _read(model: str, base: Path) -> bytes:
    path = base / os.path.expanduser(model)
    if os.path.exists(path) or model.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model, re.ASCII):
        path = path / "config.json" if os.path.isdir(path) else path
        try:
            with path.open("rb") as file:
                return file.read(_MOST_BYTES)
        except OSError as error:
            raise FlashtuneError(f"cannot read {path}: {error.strerror}") from None
    try:
        return _download(model)
    except Exception as error:
        hint = "check the name, set HF_TOKEN for a gated model, or give the path of its config.json"
        raise FlashtuneError(
            f"model {model!r} is no folder here, and fetching it failed ({brief(error)}); {hint}"
        ) from None


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    inner = next((config[key] for key in _NESTED if isinstance(config.get(key), dict)), None)
    if inner is not None:
        return _text_config({key: config[key] for key in ("dtype", "torch_dtype") if key in config} | inner)
    attention = config.get("attn_config")
    defaults = _CLASS_DEFAULTS.get(str(config.get("model_type")), {})
    return defaults | config | (attention if isinstance(attention, dict) else {})


def model_settings(model: str, base: Path, passes: list[str] | None = None) -> list[Settings]:
    """The model's settings for training and for decoding. `model` may be a path, relative to `base`."""
    try:
        config = _text_config(json.loads(decode(_read(model, base))))
    except (ValueError, AttributeError, RecursionError):
        raise FlashtuneError(f"the config of model {model!r} is not a JSON object; give its config.json") from None

    def number(*keys: str, kinds: tuple[type, ...] = (int,)) -> Any:
        return next((config[key] for key in keys if type(config.get(key)) in kinds and config[key] > 0), 0)

    heads, kind = number(*_HEADS), str(config.get("model_type"))
    dim = number("qk_nope_head_dim") + number("qk_rope_head_dim") or number("head_dim", "d_kv", "kv_channels")
    dim = dim or number("hidden_size", "n_embd", "n_embed", "d_model", "dim") // max(heads, 1)
    if not heads or not dim:
        raise FlashtuneError(
            f"the config of model {model!r} does not give its attention heads and their size; "
            "write heads and head_dim in flashtune.yaml instead"
        )
    multi_query = config.get("multi_query") is True and not config.get("new_decoder_architecture")
    causal = config.get("is_decoder") is True or not _ENCODERS.search(kind)
    window = number("sliding_window") if config.get("use_sliding_window") is not False else 0
    layers = str(config.get("layer_types", "full" * kind.startswith(("gemma", "cohere2")) + " sliding"))
    longest = number("max_position_embeddings", "n_positions", "max_seq_len", "seq_length") or 2048
    if patch := number("patch_size"):
        longest = (number("image_size") // patch) ** 2 + 1
    settings: dict[str, Any] = {
        "dtype": ["float16" if config.get("dtype", config.get("torch_dtype")) == "float16" else "bfloat16"],
        "batch": [4],
        "heads": [heads],
        "kv_heads": [1 if multi_query else number(*_KV_HEADS) or heads],
        "head_dim": [dim],
        "seq_len": [min(longest, 4096)],
        "causal": [causal],
        "window": list(dict.fromkeys([0] * ("full" in layers) + [window] * ("sliding" in layers))) or [0],
        "softcap": [float(number("attn_logit_softcapping", kinds=(int, float)))],
        "alibi": [kind == "bloom" or config.get("alibi") is True],
        "sinks": [kind == "gpt_oss"],
        "mask": ["dense" if number("relative_attention_num_buckets") else "none"],  # a position bias
    } | ({"v_dim": [number("v_head_dim")]} if number("v_head_dim") else {})
    passes = passes or ["forward", "backward", *["decode"] * causal]
    dropout = float(number(*_DROPOUT, kinds=(float,)))
    if "backward" not in passes or not dropout:
        return [settings | {"passes": passes}]
    training: dict[str, Any] = settings | {
        "passes": [name for name in passes if name != "decode"],
        "dropout": [dropout],
    }
    inference = settings | {"passes": [name for name in passes if name != "backward"]}
    return [training, inference]

"""Stand-in text, images and audio for a model, chosen by the names of its forward method's parameters."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from ..model_config import BATCH, PATCHES_A_SIDE, text_length

Inputs = dict[str, Any]

_AUDIO_FRAMES = 1000  # ten seconds
_SAMPLES_A_FRAME = 160


def _setting(config: Any, *names: str, default: int = 0) -> Any:
    return next((value for name in names if (value := getattr(config, name, None))), default)


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[-2], size[-1])


def _blank(*shape: int) -> torch.Tensor:
    return torch.empty(shape, device="meta")


def tokens(length: int) -> torch.Tensor:
    return torch.full((BATCH, length), 5)  # the lowest ids are special tokens


def _images(config: Any, parameters: set[str], length: int) -> Iterator[Inputs]:
    channels = _setting(config, "num_channels", "in_channels", default=3)
    patch = _pair(_setting(config, "patch_size", default=16))[0]
    side = PATCHES_A_SIDE
    if "grid_thw" in parameters:
        patches = _blank(BATCH * side**2, channels * _setting(config, "temporal_patch_size", default=1) * patch**2)
        name = "pixel_values" if "pixel_values" in parameters else "hidden_states"
        yield {name: patches, "grid_thw": torch.tensor([[1, side, side]] * BATCH)}
    elif "spatial_shapes" in parameters:
        side = int(_setting(config, "num_patches", default=side**2) ** 0.5)
        yield {
            "pixel_values": _blank(BATCH, side**2, channels * patch**2),
            "spatial_shapes": torch.tensor([[side, side]] * BATCH),
            "pixel_attention_mask" if "pixel_attention_mask" in parameters else "attention_mask": None,
        }
    elif "pixel_position_ids" in parameters:
        side = 48  # which every pooling size divides
        positions = torch.cartesian_prod(torch.arange(side), torch.arange(side)).expand(BATCH, -1, -1)
        yield {"pixel_values": _blank(BATCH, side**2, channels * patch**2), "pixel_position_ids": positions}
    elif "aspect_ratio_ids" in parameters:
        tiles = config.max_num_tiles
        seen = dict.fromkeys({"cross_attention_mask"} & parameters, torch.ones(BATCH, length, 1, tiles))
        yield seen | {
            "pixel_values": _blank(BATCH, 1, tiles, channels, *_pair(config.image_size)),
            "aspect_ratio_ids": torch.ones(BATCH, 1, dtype=torch.int64),
            "aspect_ratio_mask": torch.ones(BATCH, 1, tiles, dtype=torch.int64),
        }
    else:
        size = _pair(_setting(config, "image_size", "input_size", "img_size", "crop_size", default=224))
        frames = _setting(config, "num_frames", "frames_per_clip", default=1)
        for name in parameters & {"pixel_values", "pixel_values_videos"}:
            yield {name: _blank(BATCH, channels, *size)}
            yield {name: _blank(BATCH, frames, channels, *size)}


def _audio(config: Any, parameters: set[str]) -> Iterator[Inputs]:
    bins = _setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=128)
    if "input_features" in parameters:
        # Whisper and its kin take exactly two frames for each position.
        yield {"input_features": _blank(BATCH, bins, 2 * _setting(config, "max_source_positions") or _AUDIO_FRAMES)}
        yield {"input_features": _blank(BATCH, _AUDIO_FRAMES, bins)}
    if "input_values" in parameters:
        if spectrogram_frames := _setting(config, "max_length"):
            yield {"input_values": _blank(BATCH, spectrogram_frames, bins)}
        yield {"input_values": _blank(BATCH, _AUDIO_FRAMES * _SAMPLES_A_FRAME)}
        yield {"input_values": _blank(BATCH, 1, _AUDIO_FRAMES * _SAMPLES_A_FRAME)}


def _parameters(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def text_inputs(model: Any) -> Inputs:
    names = {"input_ids", "decoder_input_ids"} & _parameters(model)
    return dict.fromkeys(names, tokens(text_length(model.config.to_dict())))


def media_inputs(model: Any) -> Iterator[Inputs]:
    """An image or a sound in each layout that the model may take."""
    config, parameters = model.config, _parameters(model)
    length = text_length(config.to_dict())
    yield from _images(_setting(config, "vision_config", "encoder") or config, parameters, length)
    yield from _audio(_setting(config, "audio_config", "encoder_config", "encoder") or config, parameters)

"""The back end for decoders, encoders and cross-attention."""

from collections.abc import Iterator
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.config import CUDAGraphMode, get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)
from vllm.v1.attention.backends import utils as backend_utils

from ...api.flash_attn import flash_attn_varlen_func
from ...core.errors import FlashtuneError
from ...core.problem import MAX_HEAD_DIM
from .steps import Step, attend_over_pages
from .support import FP8_CACHES, Support, refuse_other_masks
from .warm_up import Attend, compile_for_layers, possible_steps, stand_in


class FlashtuneBackend(Support, AttentionBackend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type:
        return FlashtuneImpl

    @staticmethod
    def get_builder_cls() -> type:
        return FlashtuneBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        kinds = AttentionType
        return attn_type in (kinds.DECODER, kinds.ENCODER, kinds.ENCODER_ONLY, kinds.ENCODER_DECODER)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        """Only vLLM 0.26 asks for this and for the order below. Later releases give every back end this shape."""
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        heads_first = backend_utils.get_kv_cache_layout() == "HND"
        if include_num_layers_dimension:  # which is then axis 0
            return (1, 2, 0, 3, 4) if heads_first else (1, 0, 3, 2, 4)
        return (0, 1, 2, 3) if heads_first else (0, 2, 1, 3)


class FlashtuneBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_update_block_table = True
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        compile_for_layers(layer_names, self)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        batch = common_attn_metadata
        if isinstance(batch.causal, Tensor):
            raise FlashtuneError("flashtune takes no causal flag for each sequence; choose another attention back end")
        tokens = batch.num_actual_tokens
        # vLLM 0.26 captures such a graph on an even batch, and replays it on any batch of as many tokens.
        longest = tokens if self._is_in_a_mixed_graph(tokens) else batch.max_query_len
        return Step(tokens, longest, batch.query_start_loc, batch.seq_lens, batch.block_table_tensor, batch.causal)

    def _is_in_a_mixed_graph(self, tokens: int) -> bool:
        compilation = self.vllm_config.compilation_config
        return compilation.cudagraph_mode == CUDAGraphMode.FULL and tokens <= compilation.max_cudagraph_capture_size

    def update_block_table(self, metadata: Step, blk_table: Tensor, slot_mapping: Tensor) -> Step:
        step = copy(metadata)
        step.block_table = blk_table
        return step

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A step holds nothing that was derived from the lengths, so a drafter's changes to them show in it."""


class FlashtuneImpl(AttentionImpl):
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        config = get_current_vllm_config()
        refuse_other_masks(config.model_config)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype, self.attn_type = float(scale), kv_cache_dtype, attn_type
        self.sinks = sinks
        self._is_encoder = attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._may_see_ahead = config.attention_config.use_non_causal  # as the drafts of some speculators do
        reach = -1 if sliding_window is None else sliding_window - 1
        self._scoring: dict[str, Any] = {
            "softmax_scale": self.scale,
            "window_size": (reach, reach),  # A causal call ignores the right side.
            "softcap": float(logits_soft_cap or 0),
            "alibi_slopes": None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32),
        }

    def _keys_and_values(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Strided views of shape (pages, page_size, KV heads, dim)."""
        pages = kv_cache.transpose(1, 2)
        return pages[..., : self.head_size], pages[..., self.head_size :]

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        if not self._is_encoder:
            caches, scales = self._keys_and_values(kv_cache), (layer._k_scale, layer._v_scale)
            _custom_ops.reshape_and_cache_flash(key, value, *caches, slots, self.kv_cache_dtype, *scales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise FlashtuneError("flashtune does not quantise its output; turn vLLM's fuse_attn_quant off")
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        step, tokens = attn_metadata, attn_metadata.num_actual_tokens
        if self._is_encoder:
            self._encode(step, query[:tokens], key[:tokens], value[:tokens], output[:tokens])
        else:
            self._attend(layer, step, query[:tokens], kv_cache, output[:tokens])
        return output

    def _encode(self, step: Step, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None) -> None:
        lengths = step.query_start_loc, step.query_start_loc, step.max_query_len, step.max_query_len
        flash_attn_varlen_func(q, k, v, *lengths, **self._scoring, sinks=self.sinks, out=out)

    def _attend(self, layer: Any, step: Step, q: Tensor, kv_cache: Tensor, out: Tensor | None = None) -> None:
        descales = {}
        if self.kv_cache_dtype in FP8_CACHES:  # which vLLM allocates as bytes
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
            descales = {"k_descale": layer._k_scale, "v_descale": layer._v_scale}
        k, v = self._keys_and_values(kv_cache)
        attend_over_pages(step, q, k, v, **self._scoring, **descales, sinks=self.sinks, out=out)

    def possible_calls(self, layer: Any, builder: FlashtuneBuilder) -> Iterator[Attend]:
        """The layer's calls in steps of every size, on tensors without memory."""
        spec, dtype = builder.kv_cache_spec, layer.dtype
        dims = self.head_size, layer.head_size_v
        cache = stand_in(spec.dtype, 2, spec.block_size, self.num_kv_heads, sum(dims)).transpose(1, 2)
        is_causal = self.attn_type == AttentionType.DECODER
        may_see_ahead = self._may_see_ahead or getattr(spec, "non_causal", False)
        other_keys = getattr(layer, "attention_chunk_size", None)
        if self.attn_type == AttentionType.ENCODER_DECODER:
            other_keys = builder.vllm_config.scheduler_config.max_num_encoder_input_tokens
        for causal in {is_causal, is_causal and not may_see_ahead}:
            for step in possible_steps(builder, causal, other_keys):
                q = stand_in(dtype, step.num_actual_tokens, self.num_heads, self.head_size)
                if self._is_encoder:
                    k, v = (stand_in(dtype, len(q), self.num_kv_heads, dim) for dim in dims)
                    yield partial(self._encode, step, q, k, v)
                else:
                    yield partial(self._attend, layer, step, q, cache)

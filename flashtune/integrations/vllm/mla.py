"""The back end for MLA. Short sequences attend to the latent cache; vLLM expands it for the others, in chunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from ...api.flash_attn import flash_attn_varlen_func
from .name import backend_name
from .steps import Step, attend_over_pages
from .support import FP8_CACHES, Support, refuse_other_masks
from .warm_up import Attend, compile_for, compile_for_layers, possible_steps, sizes, stand_in

_CONTEXT_LENGTHS = 16, 128, 512, 2048, 8192, 65536  # of the chunks that are compiled for


class FlashtuneMLABackend(Support, MLACommonBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return FlashtuneMLAImpl

    @staticmethod
    def get_builder_cls() -> type:
        return FlashtuneMLABuilder


@dataclass
class MLAStep(MLACommonMetadata):
    decoding: Step | None = None  # of the short sequences, which come first


class FlashtuneMLABuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    _prefill_backend: Any

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, MLAStep)
        compile_for_layers(layer_names, self)
        # Prefill is a back end of its own, which vLLM has chosen by now. A choice of the user's stays.
        if vllm_config.attention_config.mla_prefill_backend is None:
            self._prefill_backend = FlashtunePrefill.in_place_of(self._prefill_backend)
            compile_for(self._prefill_backend.possible_calls(self), device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> MLAStep:
        step = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if step.decode is not None:
            longest = min(step.max_query_len, self.reorder_batch_threshold)
            offsets = step.query_start_loc[: step.num_decodes + 1]
            step.decoding = Step(
                step.num_decode_tokens, longest, offsets, step.decode.seq_lens, step.decode.block_table
            )
        return step


class FlashtuneMLAImpl(MLACommonImpl):
    supports_dcp = False
    supports_pcp = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        refuse_other_masks(get_current_vllm_config().model_config)
        self.supports_quant_query_input = False  # Queries stay in 16 bits over an FP8 cache.

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: MLAStep, layer: Any
    ) -> tuple[Tensor, None]:
        assert attn_metadata.decoding is not None
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        return self._attend(layer, attn_metadata.decoding, q, kv_c_and_k_pe_cache), None

    def _attend(self, layer: Any, step: Step, q: Tensor, cache: Tensor) -> Tensor:
        latent, descales = cache[:, :, None], {}
        if self.kv_cache_dtype in FP8_CACHES:
            latent = latent.view(torch.float8_e4m3fn)
            descales = {"k_descale": layer._k_scale, "v_descale": layer._k_scale}
        return attend_over_pages(
            step, q, latent, latent[..., : self.kv_lora_rank], softmax_scale=self.scale, **descales
        )

    def possible_calls(self, layer: Any, builder: FlashtuneMLABuilder) -> Iterator[Attend]:
        """The layer's calls in steps of every size, on tensors without memory."""
        spec, dtype = builder.kv_cache_spec, builder.model_config.dtype
        cache = stand_in(spec.dtype, 2, spec.block_size, self.head_size)
        for step in possible_steps(builder):
            if step.max_query_len <= builder.reorder_batch_threshold:
                q = stand_in(dtype, step.num_actual_tokens, self.num_heads, self.head_size)
                yield partial(self._attend, layer, step, q, cache)


class FlashtunePrefill(MLAPrefillBackend):
    get_name = staticmethod(backend_name)

    @classmethod
    def in_place_of(cls, other: Any) -> "FlashtunePrefill":
        names = "num_heads", "scale", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
        return cls(**{name: getattr(other, name) for name in names}, vllm_config=other.vllm_config)

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        assert output_scale is None  # `fused_output_quant_supported` says so.
        queries = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        return self._attend(q, k, v, queries, queries, causal=True, return_lse=return_softmax_lse, out=out)

    def run_prefill_context_chunk(
        self, *, q: Tensor, k: Tensor, v: Tensor, chunk: Any = None, chunk_idx: int = 0, out: Tensor | None = None
    ) -> Any:
        """vLLM 0.26 gives the index of a chunk that spans all sequences. Later releases give the chunk itself."""
        if chunk is None:
            prefill, chunks = self._prefill_metadata, self._prefill_metadata.chunked_context
            queries = prefill.query_start_loc, prefill.max_query_len
            keys = chunks.cu_seq_lens[chunk_idx], chunks.max_seq_lens[chunk_idx]
        else:
            queries, keys = (chunk.query_start_loc, chunk.max_query_len), (chunk.cu_seq_lens, chunk.max_seq_len)
        return self._attend(q, k, v, queries, keys, causal=False, return_lse=True, out=out)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, queries: tuple[Tensor, int], keys: tuple[Tensor, int], **settings: Any
    ) -> Any:
        """`queries` and `keys` are the sequences' offsets and their longest length."""
        lengths = queries[0], keys[0], queries[1], keys[1]
        return flash_attn_varlen_func(q, k, v, *lengths, softmax_scale=self.scale, **settings)

    def possible_calls(self, builder: FlashtuneMLABuilder) -> Iterator[Attend]:
        dtype, dims = builder.model_config.dtype, (self.qk_nope_head_dim + self.qk_rope_head_dim, self.v_head_dim)

        scheduler, longest = builder.vllm_config.scheduler_config, builder.model_config.max_model_len
        most_tokens = scheduler.max_num_batched_tokens

        def call(batch: int, queries: int, keys: int, **settings: bool) -> Attend:
            q = stand_in(dtype, min(batch * queries, most_tokens), self.num_heads, dims[0])
            k, v = (stand_in(dtype, batch * keys, self.num_heads, dim) for dim in dims)
            offsets = stand_in(torch.int32, batch + 1)
            return partial(self._attend, q, k, v, (offsets, queries), (offsets, keys), **settings)

        for batch, queries in product(sizes(scheduler.max_num_seqs, 1), sizes(min(most_tokens, longest), 1)):
            for wants_lse in (False, True):
                yield call(batch, queries, queries, causal=True, return_lse=wants_lse)
            for keys in _CONTEXT_LENGTHS:
                yield call(batch, queries, min(keys, longest), causal=False, return_lse=True)

"""What to change, in the terms of the code that the user can reach: their own call, or a library's setting."""

from statistics import fmean

from .operations import scores_bytes
from .summary import OWN, TORCH_NN, Row
from .wording import size

_ANY_LIBRARY = "*"
# By the kind of advice, and then by who made the call.
_TEXTS = {
    "fuse": {
        OWN: "Call F.scaled_dot_product_attention(q, k, v{arguments}) in place of the matmul, softmax and matmul.",
        TORCH_NN: "Pass need_weights=False{hint} to nn.MultiheadAttention: by default it writes attention out.{fast}",
        "timm": "Turn on timm's fused attention: set TIMM_FUSED_ATTN=2, or call "
        "timm.layers.set_fused_attn(True, experimental=True) before the model is made.",
        "transformers": 'Load the model with attn_implementation="sdpa" (or "ftune", after `import flashtune.hf`), '
        "and leave output_attentions off.",
        "diffusers": "Use diffusers' fused attention, as in model.set_attn_processor(AttnProcessor2_0()), with no "
        "attention slicing.",
        _ANY_LIBRARY: "Turn on {library}'s setting for fused attention (SDPA), if it has one: it writes attention out.",
    },
    "causal": {
        OWN: "Pass is_causal=True (causal=True to flash_attn_func) and no mask: the mask is only a causal triangle.",
        TORCH_NN: "Pass is_causal=True (tgt_is_causal=True to a decoder) beside the mask, and no key padding mask: "
        "the mask is only a causal triangle.",
        "transformers": 'Pass no attention_mask, or load the model with attn_implementation="ftune", after '
        "`import flashtune.hf`: the mask is only a causal triangle.",
        _ANY_LIBRARY: "Use {library}'s causal setting, and give the model no mask: it is only a causal triangle.",
    },
    "no mask": {
        OWN: "Pass no mask: it hides nothing.",
        TORCH_NN: "Pass the layer no mask and no key padding mask: they hide nothing.",
        _ANY_LIBRARY: "Give the model no attention mask: it hides nothing.",
    },
    "pack": {
        OWN: "Pack these padded batches and call flash_attn_varlen_func: {padding:.0%} of their tokens are padding.",
        "transformers": "Pack these batches with DataCollatorWithFlattening, use_cache=False and "
        'attn_implementation="ftune", after `import flashtune.hf`: {padding:.0%} of their tokens are padding.',
        _ANY_LIBRARY: "Have the sampler batch sequences of like length, and the collator pad only to the longest: "
        "{padding:.0%} of these batches' tokens are padding.",
    },
    "switch": {
        _ANY_LIBRARY: "Use the switch, as in `flashtune run -- COMMAND`: flashtune's kernels are faster on these calls."
    },
    "math": {
        _ANY_LIBRARY: "Stop asking for PyTorch's math back end, and use the switch, as in `flashtune run -- COMMAND`: "
        "flashtune has fused forward-mode and second derivatives, and never stores a call's {scores} of scores."
    },
    "tune": {_ANY_LIBRARY: "Tune, as in `flashtune tune -- COMMAND`: other configs are faster on these calls."},
    "graph": {
        "transformers": 'Run the model in a CUDA graph (cache_implementation="static" in generate, or else '
        "torch.compile's reduce-overhead mode): the GPU waits for the host.",
        _ANY_LIBRARY: "Capture this loop in a CUDA graph (torch.compile's reduce-overhead mode): the GPU waits for "
        "the host.",
    },
}
_OFF_THE_FAST_PATH = " With a mask, inference also needs torch.backends.mha.set_fastpath_enabled(False)."
_BEYOND_SDPA = (
    " SDPA cannot do all that is done to these scores: a soft cap or the like needs flex_attention's score_mod, or "
    '"ftune" in transformers.'
)


def remedy(kind: str, row: Row) -> str:
    problem, texts = row.problem, _TEXTS[kind]
    hint, is_masked = ", is_causal=True" * row.is_only_causal, problem.mask != "none"
    has_function = any(one.kind == "function" for recipe in row.recipes for one in recipe.operations)
    text = texts.get(row.caller, texts[_ANY_LIBRARY]).format(
        library=row.caller,
        padding=1 - fmean([share for _, sequences in row.masks for share in sequences] or [1]),
        arguments=(hint or ", attn_mask=mask" * is_masked)
        + f", dropout_p={problem.dropout:g}" * bool(problem.dropout)
        + ", enable_gqa=True" * (problem.group > 1),
        hint=hint,
        scores=size(scores_bytes(problem)),
        fast=_OFF_THE_FAST_PATH * is_masked,
    )
    return text + _BEYOND_SDPA * (has_function and kind == "fuse")

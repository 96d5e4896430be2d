"""An attention problem: shapes, dtype, pass and features, never tensors. Its rules hold for calls and files alike."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from math import inf

from ..formulas.text import fingerprint, formula_refusal
from . import topk_rules
from .errors import Violation
from .prefixes import Prefixes, prefixes_text, shared_pages
from .score_terms import MASK, SCORE_TERMS, ScoreTerm

PASSES = ("forward", "backward", "decode")
DERIVATIVE_PASSES = ("jvp", "double_backward")  # only a program that asks for these derivatives runs them
ALL_PASSES = (*PASSES, *DERIVATIVE_PASSES)
# A pass's MMAs, with those that recompute the scores once, and its memory traffic, as multiples of the forward pass's.
_FLOPS, _TRAFFIC = {"backward": 2.5, "jvp": 3, "double_backward": 5}, {"backward": 2, "jvp": 2, "double_backward": 3}
DTYPES = ("float16", "bfloat16", "float32")
MASKS = ("none", "keys", "dense")
FP8 = "float8_e4m3fn"
ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, FP8: 1}
ITEM_BYTES |= {"int8": 1, "int16": 2, "int32": 4, "int64": 8, "bool": 1, "uint8": 1}
MAX_HEAD_DIM = 512
LATENT_DIMS = 576, 512  # These head dims of K and V in MLA's cache are the only ones past that limit.
LATENT_LIMITS = "with no mask or tangent, and in fp32 or FP8 only over a cache or with indices"
UNKNOWN_FUNCTION = "?"  # in place of a formula, for a function that PyTorch ran and flashtune cannot
Step = tuple[tuple[int, int, int], ...]  # (count, queries, keys) for each kind of sequence in a serving step
_SHORT_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}
_SIZES = ("batch", "heads", "kv_heads", "queries", "keys", "head_dim", "v_dim")


@dataclass(frozen=True)
class Problem:
    """For a packed batch, `batch` counts the sequences, and `queries` and `keys` are the longest lengths."""

    pass_: str
    dtype: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    v_dim: int
    causal: bool = False
    window: tuple[int, int] = (-1, -1)  # keys to the left and to the right of a query; -1 is unlimited
    dropout: float = 0.0
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    varlen: bool = False
    mask: str = "none"  # "keys" is a mask that all queries and heads of a sequence share
    page_size: int = 0
    fp8_cache: bool = False
    deterministic: bool = False
    score_mod: str = ""  # this and the next are formulas, as formulas/text.py writes them
    mask_mod: str = ""
    block_size: tuple[int, int] = (0, 0)  # of a BlockMask, in queries and keys. Without one, `mask_mod` is scanned.
    # The share of blocks that `mask_mod` leaves. A call cannot know it without waiting, so it tells no problems apart.
    density: float = field(default=1.0, compare=False)
    fp8_queries: bool = False  # as the keys and values are; `dtype` is then the output's
    draft: bool = False  # a mask among the last keys, for a tree of speculative tokens
    step: Step = ()  # the lengths to measure a paged, packed batch with. A call cannot know them either.
    shared: Prefixes = ()  # likewise, the prefixes whose pages its sequences share
    topk: int = 0  # the indices of a query, each of which names `topk_block` keys; 0 is dense attention
    topk_block: int = 1
    topk_per_head: bool = False  # each KV head has its own indices, or each head of an indexer
    k_is_v: bool = False  # with `topk`: V is K, or its first columns
    overlap: float = field(default=0.0, compare=False)  # the share of its indices that a query's neighbours have too
    indexer: bool = False  # it picks the indices, and does not attend
    compress_ratio: int = 1  # this and the next are as in `topk_indices`
    local_blocks: int = 0

    @property
    def operation(self) -> str:
        """What a kernel must be written for: the pass, unless the problem has top-k indices."""
        return "indexer" if self.indexer else f"topk_{self.pass_}" if self.topk else self.pass_

    @property
    def first_position(self) -> int:
        """Where query 0 stands, in tokens. Compressed keys may have left out the last few tokens."""
        whole = self.compress_ratio > 1 and self.keys == self.queries // self.compress_ratio
        return 0 if whole else self.keys * self.compress_ratio - self.queries

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.heads // self.kv_heads

    @property
    def window_size(self) -> tuple[int, int]:
        """The window size to the left and to the right, which is 0 if the problem is causal."""
        return self.window[0], 0 if self.causal else self.window[1]

    @property
    def score_terms(self) -> tuple[ScoreTerm, ...]:
        """The score terms that are on, in the order that they are applied."""
        return tuple(term for term in SCORE_TERMS if getattr(self, term.name) not in (0, "none"))

    @property
    def is_derivative(self) -> bool:
        """Whether its pass gives gradients or tangents."""
        return self.pass_ not in ("forward", "decode")

    @property
    def earlier_passes(self) -> tuple[str, ...]:
        """Those that a program runs before it can run this one."""
        return {"backward": ("forward",), "double_backward": ("forward", "backward", "jvp")}.get(self.pass_, ())

    @property
    def is_latent(self) -> bool:
        return (self.head_dim, self.v_dim) == LATENT_DIMS

    @property
    def is_wide(self) -> bool:
        """Whether a tile of whole rows is too large for the usual kernels to be fast."""
        return max(self.head_dim, self.v_dim) > 256

    @property
    def decoded_queries(self) -> int:
        """A serving step's forward pass leaves the sequences with up to so many queries to a decode pass."""
        if not (self.pass_ == "forward" and self.varlen and self.page_size) or self.dropout:
            return 0
        rows = 32 if max(self.head_dim, self.v_dim) <= 128 and self.dtype != "float32" else 16  # of one tile
        return max(rows // self.group, 1)

    @property
    def decode_part(self) -> "Problem":
        """The decode problem of a serving step: the short sequences, which its forward pass skips."""
        step = tuple(kind for kind in self.step if kind[1] <= self.decoded_queries)
        batch = sum(count for count, _, _ in step) or self.batch
        return replace(self, batch=batch, queries=self.decoded_queries, step=step).in_pass("decode")

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """The queries and the keys of each sequence of `step`."""
        return [(queries, keys) for count, queries, keys in self.step for _ in range(count)]

    @property
    def has_block_lists(self) -> bool:
        """Whether the blocks to visit are found on the device."""
        return bool(self.mask_mod) or self.mask == "dense"

    @property
    def may_split_keys(self) -> bool:
        """Whether a forward pass can share a sequence's keys among several programs. fp32 would lose digits."""
        return not (self.varlen or self.has_block_lists or self.window[0] >= 0 or self.dtype == "float32")

    @property
    def is_custom(self) -> bool:
        """Whether the kernels run a caller's function or read a caller's dense mask."""
        return bool(self.score_mod) or self.has_block_lists

    @property
    def fingerprint(self) -> str:
        """A hash of its score_mod and mask_mod that ignores their run-time numbers. It is empty if it has neither."""
        parts = {"score": fingerprint(self.score_mod), "mask": fingerprint(self.mask_mod)}
        return " ".join(f"{name}={value}" for name, value in parts.items() if value)

    @property
    def last_positions(self) -> dict[str, int]:
        """The largest of each argument that its functions are given."""
        return {"batch": self.batch - 1, "head": self.heads - 1, "query": self.queries - 1, "key": self.keys - 1}

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def kv_item_bytes(self) -> int:
        return 1 if self.fp8_cache else self.item_bytes

    @property
    def visible_pairs(self) -> float:
        """The area of one head's visible scores. A causal square counts as exactly half, as is the custom."""
        if self.topk:
            return topk_rules.scored_pairs(self)
        left, right = self.window_size
        diagonal = self.keys - self.queries

        def below(offset: float) -> float:
            """The area where key < query + offset."""
            corners = (offset + self.queries, offset + self.queries - self.keys, offset, offset - self.keys)
            a, b, c, d = (max(corner, 0) ** 2 / 2 for corner in corners)
            return a - b - c + d

        upper = self.queries * self.keys if right < 0 else below(diagonal + right)
        return max(self.density * (upper - (0 if left < 0 else below(diagonal - left))), min(self.queries, self.keys))

    @property
    def relative_flops(self) -> float:
        """As a multiple of the forward pass's."""
        return _FLOPS.get(self.pass_, 1)

    @property
    def flops(self) -> float:
        if self.step:
            return self.useful_work(self.lengths)[0]
        forward = 2 * self.batch * self.heads * self.visible_pairs * (self.head_dim + self.v_dim * (not self.indexer))
        return forward * self.relative_flops

    @property
    def bytes_moved(self) -> int:
        """The least memory traffic: each input read once and each output written once."""
        if self.step or self.shared:
            return int(self.useful_work(self.lengths or [(self.queries, self.keys)] * self.batch)[1])
        left = self.window[0]
        keys = self.keys if left < 0 else min(self.keys, left + self.queries)
        if self.topk and not self.indexer:
            keys = min(keys, self.queries * self.topk * self.topk_block)
        of_a_query = self.head_dim * (1 if self.fp8_queries else self.item_bytes) + self.v_dim * self.item_bytes
        once = self.queries * self.heads * of_a_query + keys * self._key_bytes
        return self.batch * once * _TRAFFIC.get(self.pass_, 1)

    @property
    def _key_bytes(self) -> int:
        """Of one position in K and V."""
        return self.kv_heads * (self.head_dim + self.v_dim * (not (self.is_latent or self.k_is_v))) * self.kv_item_bytes

    def _repeated_keys(self, lengths: list[tuple[int, int]]) -> int:
        """The keys that a sequence sees in pages which another has read already."""
        left, page_size, repeated = self.window[0], self.page_size, 0
        for _, owner, columns in shared_pages(self.shared, lengths, page_size) if self.shared else ():
            queries, keys = lengths[owner]  # Of its group, the owner's window starts last.
            first = max(columns.start * page_size, 0 if left < 0 else keys - queries - left)
            repeated += max(columns.stop * page_size - first, 0)
        return repeated

    def useful_work(self, lengths: Iterable[tuple[int, int]]) -> tuple[float, float]:
        """FLOPs and bytes, given the real queries and keys of each sequence."""
        parts, lengths = [], [(queries, keys) for queries, keys in lengths]
        for (queries, keys), count in Counter(lengths).items():
            one = replace(self, batch=count, queries=queries, keys=keys, step=(), shared=())
            if self.mask == "keys" and self.causal and self.queries == self.keys:  # taken as padded on the right
                parts += [replace(one, queries=keys), replace(one, queries=queries - keys, causal=False)]
            else:
                parts.append(one)
        repeated_bytes = self._repeated_keys(lengths) * self._key_bytes
        return sum(part.flops for part in parts), sum(part.bytes_moved for part in parts) - repeated_bytes

    @cached_property
    def features(self) -> tuple[str, ...]:
        """Names of the features that are on."""
        on = {
            "causal": self.causal,
            "window": self.window != (-1, -1),
            "dropout": self.dropout > 0,
            **{term.name: True for term in self.score_terms if term is not MASK},
            "sinks": self.sinks,
            "varlen": self.varlen,
            "key-mask": self.mask == "keys",
            "dense-mask": self.mask == "dense",
            "score-mod": bool(self.score_mod),
            "mask-mod": bool(self.mask_mod),
            "paged": self.page_size > 0,
            "fp8": self.fp8_cache,
            "fp8-queries": self.fp8_queries,
            "draft": self.draft,
            "deterministic": self.deterministic,
            "topk": self.topk > 0,
            "per-head": self.topk_per_head,
            "k-is-v": self.k_is_v and not self.indexer,
            "indexer": self.indexer,
        }
        return tuple(name for name, is_on in on.items() if is_on)

    @property
    def label(self) -> str:
        """Its pass and its shape class, which is all but the sizes that are run-time arguments, as an identifier."""
        dims = f"d{self.head_dim}" + f"v{self.v_dim}" * (self.v_dim != self.head_dim)
        return "_".join([self.pass_, _SHORT_DTYPES.get(self.dtype, self.dtype), dims, *self.features]).replace("-", "")

    def routed(self, may_decode: bool, top_left: bool = False, invariant: bool = False) -> "Problem":
        """The pass that runs this shape, and the problem in the form that kernels and profiles know.

        Decoding is for so few queries that the keys must be split, or the heads packed, to fill a card. If results
        must be `invariant` with the batch, only a sequence's own queries may decide that.
        """
        if self.topk:
            return self.in_pass(self.pass_ if self.is_derivative else "forward")
        few_rows = self.queries <= 16 or self.queries * self.heads <= 128 * self.kv_heads
        few_tiles = self.batch * self.heads * self.queries <= 48 * 128 and self.keys >= 2048
        few_tiles = few_tiles and (self.queries < 128 or self.fp8_cache or not self.may_split_keys)
        decodes = self.keys >= 4 * self.queries and (few_rows or few_tiles)
        if self.is_latent and (self.queries <= 16 or not self._is_plain_latent()):
            decodes = True
        elif invariant and self.varlen:
            if may_decode and 0 < self.queries <= self.decoded_queries:
                return self.decode_part
            decodes = False
        elif invariant:
            decodes = few_rows
        may_decode = may_decode and not (self.dropout or self.mask_mod)  # split-KV skips no blocks
        decodes = self.queries > 0 and (self.draft or (may_decode and decodes))
        return self.in_pass(self.pass_ if self.is_derivative else "decode" if decodes else "forward", top_left)

    def in_pass(self, pass_: str, top_left: bool = False) -> "Problem":
        left, right = self.window_size
        if pass_ == "decode" and self.queries == 1 and not top_left:  # the last query sees to the end anyway
            right = -1
        deterministic = self.deterministic and pass_ == "backward"
        return replace(self, pass_=pass_, causal=right == 0, window=(left, right or -1), deterministic=deterministic)

    def as_dispatched(self) -> "Problem":
        """`routed`, for a problem whose pass was written down. A forward pass stays one, as it does in training."""
        return self.routed(may_decode=self.pass_ == "decode" or bool(self.step))

    def in_any_batch(self, cached: bool) -> "Problem":
        """The problem that chooses a batch-invariant config. It ignores the batch size and a cache's capacity."""
        queries = 4096 if self.varlen and self.pass_ == "forward" else self.queries
        return replace(self, batch=16, queries=queries, keys=4096 if self.varlen or cached else self.keys)

    def refusal(self) -> str | None:
        """Why a file may not hold this problem, if so. It must be valid on a GPU, and unlike a call not be empty."""
        for name, allowed in (("pass_", ALL_PASSES), ("dtype", DTYPES), ("mask", MASKS)):
            if getattr(self, name) not in allowed:
                return f"{name.rstrip('_')} is {getattr(self, name)!r}; expected one of {', '.join(allowed)}"
        for name in _SIZES:
            if getattr(self, name) < 1:
                return f"{name} is {getattr(self, name)}; expected a number from 1 to 2^31 - 1"
        violation = self.violation(on_gpu=True) or topk_rules.stray_setting(self)
        return violation.message if violation else None

    def violation(self, on_gpu: bool) -> Violation | None:
        """The first rule that it breaks. The CPU path has none of the kernels' limits of size."""
        found = self._of_sizes(on_gpu) or self._of_numbers() or self._of_caches() or self._of_functions()
        return found or (topk_rules.violation(self) if self.topk else None)

    def _of_sizes(self, on_gpu: bool) -> Violation | None:
        if self.heads != self.kv_heads and (self.kv_heads == 0 or self.heads % self.kv_heads != 0):
            return Violation("kv_heads", f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        for name in ("head_dim", "v_dim"):
            if getattr(self, name) < 1 or (on_gpu and getattr(self, name) > MAX_HEAD_DIM and not self._may_be_latent()):
                limit = f"at most {MAX_HEAD_DIM}, or MLA's 576 and 512, {LATENT_LIMITS}"
                return Violation(name, f"head_dim and v_dim can be {limit}")
        for name in _SIZES if on_gpu else ():
            size = getattr(self, name)
            if isinstance(size, int) and size >= 2**31:  # A symbolic size may have no value until the graph runs.
                return Violation(name, f"{name} is {size}; expected a number from 1 to 2^31 - 1")
        return None

    def _is_plain_latent(self) -> bool:
        """Whether the latent has a forward and a backward pass. The others are only decoded."""
        return self.dtype != "float32" and not (self.page_size or self.fp8_cache)

    def _may_be_latent(self) -> bool:
        if not self.is_latent or self.mask != "none" or self.score_mod or self.mask_mod:
            return False
        has_cache = self.page_size > 0 or not (self.varlen or self.fp8_queries)
        is_decoded = (self.pass_ == "decode" or self.topk > 0) and has_cache
        return is_decoded or (self.pass_ in PASSES and self._is_plain_latent())

    def _of_numbers(self) -> Violation | None:
        if not 0 <= self.dropout < 1:
            return Violation("dropout", "dropout must be at least 0 and under 1")
        if self.dropout and self.pass_ == "decode":
            return Violation("dropout", "decode takes no dropout")
        for term in SCORE_TERMS:
            if not term.axes and not -inf < getattr(self, term.name) < inf:
                return Violation(term.name, f"{term.name} is {getattr(self, term.name)}; expected a finite number")
        if self.softcap < 0:
            return Violation("softcap", "softcap must be 0 (off) or positive")
        if min(self.window) < -1:
            return Violation("window", "a window size must be -1 (unlimited) or more")
        if self.page_size < 0:
            return Violation("page_size", "page_size must be 0 (not paged) or positive")
        return None

    def _of_caches(self) -> Violation | None:
        """Which features go with a paged or FP8 cache, a packed batch, a draft and a serving step."""
        paged, masked = self.page_size > 0, self.mask != "none"
        if self.is_derivative and (paged or self.fp8_cache):
            what = "dtype fp8" if self.fp8_queries else "a paged or FP8 cache"
            return Violation("pass_", f"{what} has no {self.pass_} pass")
        if self.fp8_queries and not (self.fp8_cache and self.dtype == "bfloat16"):
            return Violation("fp8_queries", "fp8_queries need fp8_cache and bfloat16")
        if self.fp8_cache and self.dtype not in ("float16", "bfloat16"):
            return Violation("dtype", "an FP8 cache needs float16 or bfloat16 queries")
        if self.fp8_queries and paged and not self.varlen:
            return Violation("fp8_queries", "paged FP8 queries need varlen")
        if paged and (masked or (self.dropout and not self.varlen)):
            return Violation("page_size", "a paged cache takes no mask, and dropout only with varlen")
        if self.varlen and masked:
            return Violation("mask", "a varlen batch takes no mask")
        if self.draft and (self.pass_ != "decode" or self.varlen or masked or self.fp8_queries):
            return Violation("draft", "a draft is for decode, with no mask, no varlen and no FP8 queries")
        if self.step and not (self.varlen and paged):
            return Violation("step", "a step needs varlen and a page_size")
        if self.step and not self._holds_its_step():
            lengths = "from 1 to q_len queries and up to seq_len keys"
            return Violation("step", f"a step's sequences must number batch, and have {lengths}")
        return self._of_prefixes() if self.shared else None

    def _of_prefixes(self) -> Violation | None:
        sizes, keys = zip(*self.shared, strict=True)
        if not self.page_size:
            return Violation("shared", "shared prefixes need a page_size")
        if min(keys) < 1 or any(inner >= outer for outer, inner in pairwise([*sizes, 1])):
            return Violation("shared", "shared needs keys, and groups of 2 or more that get smaller at each level")
        if sum(keys) >= self.keys:
            return Violation("shared", f"shared has {sum(keys)} keys; a sequence's {self.keys} must include them")
        return None

    def _of_functions(self) -> Violation | None:
        for name in ("score_mod", "mask_mod"):
            if getattr(self, name) and (refusal := formula_refusal(getattr(self, name), name == "mask_mod")):
                return Violation(name, f"{name}: {refusal}")
        if self.pass_ in DERIVATIVE_PASSES and (self.score_mod or self.mask_mod or self.topk):
            return Violation("score_mod", f"score_mod, mask_mod and topk have no {self.pass_} pass")
        has_blocks = self.block_size != (0, 0)
        if self.score_mod or self.mask_mod:
            allowed = {"score-mod", "mask-mod", "deterministic"}
            if not (self.score_mod or has_blocks):  # A mask_mod alone also serves transformers, which has these.
                allowed |= {"dropout", "softcap", "sinks"}
            if others := set(self.features) - allowed:
                return Violation("mask_mod", f"score_mod and mask_mod cannot go with {min(others)}")
        if not self.mask_mod and (has_blocks or self.density != 1):
            return Violation("block_size", "block_size and density need a mask_mod")
        if self.score_mod and self.mask_mod and not has_blocks:
            return Violation("block_size", "a mask_mod beside a score_mod needs a block_size")
        if has_blocks and not all(0 < size <= 2**30 for size in self.block_size):
            return Violation("block_size", "block_size must be from 1 to 2^30")
        if not 0 <= self.density <= 1:
            return Violation("density", "density must be from 0 to 1")
        return None

    def _holds_its_step(self) -> bool:
        fit = (count > 0 and 0 < q <= self.queries and 0 < k <= self.keys for count, q, k in self.step)
        return all(fit) and sum(count for count, _, _ in self.step) == self.batch

    def __str__(self) -> str:
        dtype = "fp8" if self.fp8_queries else _SHORT_DTYPES.get(self.dtype, self.dtype)
        lengths = f"{self.keys}" if self.queries == self.keys else f"{self.queries}:{self.keys}"
        heads = f"{self.heads}" if self.group == 1 else f"{self.heads}/{self.kv_heads}"
        dims = f"{self.head_dim}" if self.head_dim == self.v_dim else f"{self.head_dim}/{self.v_dim}"
        valued = {"window": f"window={self.window[0]},{self.window[1]}", "paged": f"page={self.page_size}"}
        valued |= {
            "score-mod": f"score={fingerprint(self.score_mod)}",
            "mask-mod": f"mask={fingerprint(self.mask_mod)}",
        }
        valued["topk"] = topk_rules.text(self)
        features = (valued.get(name, name) for name in self.features if dtype != "fp8" or "fp8" not in name)
        step = [f"step={step_text(self.step).replace(' ', '')}"] if self.step else []
        step += [f"shared={prefixes_text(self.shared).replace(' ', '')}"] if self.shared else []
        return " ".join([self.pass_, dtype, f"{self.batch}x{lengths}x{heads}x{dims}", *features, *step])


def step_text(step: Step) -> str:
    return " + ".join("{} x {}:{}".format(*kind) for kind in step)


def step_sizes(step: Step) -> dict[str, int]:
    """The smallest `batch`, `queries` and `keys` that hold it."""
    counts, queries, keys = zip(*step, strict=True)
    return {"batch": sum(counts), "queries": max(queries), "keys": max(keys)}

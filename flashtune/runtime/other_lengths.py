"""The calls that a program may go on to make: those that it has made, at other lengths.

No kernel compiles a length in. But lengths choose the pass, the kernel and the config, decide which small kernels
run beside the main one, and give a dense mask's rows their alignment. Planning these calls finds all such binaries.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import log2

from ..core.call import Call, View
from ..core.plan import ceil_div
from .request import stem_of

_HALF_OCTAVES = [16, *(length for power in range(5, 16) for length in (2**power, 3 * 2 ** (power - 1)))]
# Where queries and keys differ, every pair of these is tried. Decoding fits its tiles to the few queries.
_FEW_QUERIES, _QUERIES = [1, 2, 4, 8], [16, 32, 64, 128, 256, 1024, 4096, 16384]
_KEYS = [64, 128, 512, 2048, 8192, 32768]
_BATCHES, _MOST_TOKENS = [1, 16, 256], 2**20


def at_other_lengths(call: Call) -> Iterator[Call]:
    """The nearest come first. They serve only for planning, since their strides are not those of real tensors."""
    problem = call.problem
    own = problem.batch, problem.queries, problem.keys

    def distance(sizes: tuple[int, ...]) -> float:
        return sum(abs(log2((size or 1) / (old or 1))) for size, old in zip(sizes, own, strict=True))

    for sizes in sorted({own, *_sizes(call)}, key=distance):
        yield from _with_either_alignment(_resized(call, *sizes))


def in_evaluation(call: Call) -> Call:
    """A training step's forward call, as the same model makes it under `eval` and `no_grad`."""
    views = {name: view for name, view in call.views.items() if name not in ("row_max", "log_sum", "seed")}
    return replace(call, problem=replace(call.problem, dropout=0.0).routed(True, call.top_left), views=views)


def _is_training(call: Call) -> bool:
    return "row_max" in call.views


def _sizes(call: Call) -> Iterator[tuple[int, int, int]]:
    """Batches, queries and keys. Self-attention stays square, and a single query or a draft keeps its size."""
    problem, infers = call.problem, not _is_training(call)
    if problem.queries == problem.keys and not (problem.page_size or problem.draft):
        pairs = [(length, length) for length in _HALF_OCTAVES]
        if infers and (problem.causal or problem.mask == "dense"):  # a prompt, after which tokens are generated
            pairs += product([1], _KEYS)
    elif problem.draft or (problem.queries == 1 and not problem.varlen):
        pairs = [*product([problem.queries], _HALF_OCTAVES)]
    else:
        pairs = [*product(_FEW_QUERIES * infers + _QUERIES, _KEYS)]
    for batch, pair in product({problem.batch, *_BATCHES}, pairs):
        if batch == problem.batch or batch * max(pair) <= _MOST_TOKENS:
            yield batch, *pair


def _resized(call: Call, batch: int, queries: int, keys: int) -> Call:
    old, views = call.problem, dict(call.views)
    changes = (batch, old.batch), (queries, old.queries), (keys, old.keys)
    growth = max(ceil_div(now, was or 1) for now, was in changes)
    for name, view in call.views.items():
        stem = stem_of(name)
        if stem in ("q", "out") or (stem in ("k", "v") and not old.page_size):
            length = keys if stem in ("k", "v") else queries
            views[name] = _with_rows(view, (1, batch * length) if old.varlen else (batch, length))
        elif stem == "mask":  # its gradient has size 1 along the axes that it broadcasts along
            sizes = zip(view.shape, (batch, queries, old.heads, keys), strict=True)
            views[name] = view._replace(shape=tuple(1 if was == 1 and name == "d_mask" else now for was, now in sizes))
        elif stem.startswith(("score_mod", "mask_mod")):  # they grow too, so an index that is in range stays so
            views[name] = view._replace(shape=tuple(size * growth for size in view.shape))
    problem = replace(old, batch=batch, queries=queries, keys=keys, step=())
    if queries == 1 and old.mask == "dense" and not views["mask"].strides[2]:
        problem = replace(problem, mask="keys")
    top_left = call.top_left and (queries > 1 or old.queries == 1)  # a generated token sees all the keys before it
    problem = problem.routed(not _is_training(call), top_left, call.invariant)
    return replace(call, problem=problem, views=views, top_left=top_left)


def _with_rows(view: View, rows: tuple[int, int]) -> View:
    """An axis of size 1 has no stride, and gets one that does not spoil the alignment."""
    axes = zip(view.shape, view.strides[:2], strict=False)
    strides = (16 * view.shape[-1] if size == 1 else stride for size, stride in axes)
    return view._replace(shape=(*rows, *view.shape[2:]), strides=(*strides, *view.strides[2:])).without_idle_strides()


def _with_either_alignment(call: Call) -> Iterator[Call]:
    """The rows of a dense mask lie on 16-byte boundaries only at some lengths."""
    if call.problem.mask != "dense":
        yield call
        return
    mask = call.views["mask"]
    for step in (16, 17):
        strides = (*(step if stride else 0 for stride in mask.strides[:3]), mask.strides[3])
        yield replace(call, views={**call.views, "mask": mask._replace(strides=strides)})

"""The built-in changes to a score, as data.

The checks, the custom ops, a call's description, the CPU path, the reference and the sample inputs all follow this
table. A new term needs an entry here, a field of `Problem`, a public argument and its variant in the kernels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

SCORE_AXES = ("batch", "heads", "queries", "keys")
Formula = Callable[[Any, Any, Any], Any]


@dataclass(frozen=True)
class ScoreTerm:
    """Its argument is a tensor if it has `axes`, and otherwise a number, of which 0 is off.

    A formula takes the scores, the argument, and each key's position minus its query's. All broadcast to SCORE_AXES.
    """

    name: str  # of the field of `Problem`
    argument: str  # of the public functions and the custom ops
    apply: Formula
    derivative: Formula | None = None  # with respect to the score; None is 1
    second_derivative: Formula | None = None  # likewise; a term that has a `derivative` needs it
    axes: tuple[str, ...] = ()  # some of SCORE_AXES, in that order. The caller may leave out the batch.
    sample: Callable[[Any], Sequence[Any]] | None = None  # typical values for a problem, with no batch axis

    def block_of(self, tensor: Any, block: Sequence[slice]) -> Any:
        """The view of the argument that goes with a block of scores, which has a slice for each of SCORE_AXES."""
        given = self.axes[len(self.axes) - tensor.ndim :]
        tensor = tensor[tuple(slice(None) if axis in given else None for axis in SCORE_AXES)]
        return tensor[tuple(slice(None) if size == 1 else part for size, part in zip(tensor.shape, block, strict=True))]


SOFTCAP = ScoreTerm(
    "softcap",
    "softcap",
    apply=lambda score, cap, _: (score / cap).tanh() * cap,
    derivative=lambda score, cap, _: 1 - (score / cap).tanh() ** 2,
    second_derivative=lambda score, cap, _: -2 / cap * (score / cap).tanh() * (1 - (score / cap).tanh() ** 2),
)
ALIBI = ScoreTerm(
    "alibi",
    "alibi_slopes",
    apply=lambda score, slope, distance: score - (slope * distance.abs()).to(score.dtype),
    axes=("batch", "heads"),
    sample=lambda problem: [2 ** (-8 * (head + 1) / problem.heads) for head in range(problem.heads)],
)
# It alone may be bool, broadcasts along any axis, lets kernels skip blocks, and has a gradient.
MASK = ScoreTerm(
    "mask",
    "attn_mask",
    apply=lambda score, mask, _: score + mask.to(score.dtype) if mask.is_floating_point() else score.where(mask, -inf),
    axes=SCORE_AXES,
)

SCORE_TERMS = (SOFTCAP, ALIBI, MASK)  # in the order that they are applied

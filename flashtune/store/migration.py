"""Brings a format-1 profile up to date, so that what a user tuned still applies."""

from typing import Any

from ..core.profile import Entry

# By kernel, each knob that changed between formats 1 and 2: its new name, or None if it was dropped.
RENAMED_KNOBS: dict[str, dict[str, str | None]] = {
    "hopper.forward": {"groups": "warp_groups", "sums_by_product": "row_sum_mma", "take_turns": None},
    "portable.backward": {"block_owned": "block_outer", "block_swept": "block_inner", "apart": "separate_dk_dv"},
}
# The knobs that format 2 added, with the values that give the kernels of format 1.
ADDED_KNOBS: dict[str, dict[str, Any]] = {"portable.backward": {"one_sweep": False}}
_PORTABLE_SOURCES = "4244c9a78c9f", "31553a08c16e"  # the `source_hash` of the portable kernels of 0.1.0 and 0.2.0


def migrate_config(kernel: str, config: dict[str, Any]) -> dict[str, Any]:
    """As with any stored config, a call uses the result only if its kernel offers it."""
    renamed = RENAMED_KNOBS.get(kernel, {})
    kept = {new: value for old, value in config.items() if (new := renamed.get(old, old)) is not None}
    return ADDED_KNOBS.get(kernel, {}) | kept


def predates(entry: Entry, family: str) -> bool:
    """Whether it was tuned before `family` could take its problem, or before its dtype or dims had fast configs."""
    problem = entry.problem
    if problem.pass_ == "decode":
        has_new_dims = (
            family == "hopper" and not problem.is_latent and (problem.is_wide or problem.v_dim != problem.head_dim)
        )
    else:
        has_new_dims = problem.is_wide and (family == "hopper" or problem.pass_ == "backward")
    if has_new_dims and problem.dtype != "float32" and entry.source_hash in _PORTABLE_SOURCES:
        return True
    is_new = family == "ampere" or (family == "hopper" and (problem.deterministic or problem.page_size > 0))
    if problem.pass_ != "decode":
        is_new |= problem.dtype == "float32" or (family == "hopper" and problem.mask == "dense")
    return is_new and entry.source_hash == _PORTABLE_SOURCES[0]

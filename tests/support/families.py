"""A test of one kernel family must not pass on another family's kernels."""

import pytest

from flashtune.kernels.registry import kernels_for

# The portable kernels that a family has none of its own for.
BORROWED = {"portable": (), "hopper": ("portable.append",), "ampere": ("portable.append", "portable.decode")}


def assert_family_ran(family, ran, device):
    """Each pass that the family's kernel accepts must have run on it. `ran` is what `recorded` gave.

    A test whose calls the family refuses, all of them, has shown nothing of it, and skips with the reasons.
    """
    refusals = set()
    for kernel_name, call in ((entry.kernel, entry.call) for entry in ran):
        if kernel_name == "pytorch":
            refusals.add("they take the CPU path")
        elif not kernel_name.startswith(f"{family}.") and kernel_name not in BORROWED[family]:
            kernel = next((k for k in kernels_for(device, call.problem.operation) if k.family == family), None)
            assert kernel is not None, f"no {family} kernel is loaded for {call.problem}, so {kernel_name} ran"
            refusal = kernel.refusal(call, device) or ("" if kernel.configs(call.problem, device) else "no config")
            assert refusal, f"{kernel.name} accepts {call.problem}, but {kernel_name} ran"
            refusals.add(refusal)
    if refusals and not any(entry.kernel.startswith(f"{family}.") for entry in ran):
        pytest.skip(f"the {family} kernels take none of its calls: {'; '.join(sorted(refusals))}")

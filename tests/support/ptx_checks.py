"""What can be told of a Hopper kernel from its PTX, with no GPU."""

import re
from collections import Counter


def barrier_faults(ptx):
    """No two allocations of mbarriers may overlap, and each must be arrived at and waited for, but for an idle one.

    Two users of one allocation leave another without any.
    """
    uses = re.findall(r"mbarrier\.(init|arrive|try_wait)[^\[;]*\[at\+(-\d+)\]", ptx)
    counts = Counter(int(offset) for action, offset in uses if action == "init")
    places = Counter(offset + 8 * index for offset, count in counts.items() for index in range(count))
    faults = [f"the barrier at {place} is allocated twice" for place, count in places.items() if count > 1]
    arrived, awaited = ({int(offset) for other, offset in uses if other == action} for action in ("arrive", "try_wait"))
    idle = 1 if re.search(r"\.entry \w*forward(?!\w*_wide\b)", ptx) else 0
    if not arrived <= awaited <= set(counts) or len(counts) - len(arrived) != idle:
        faults.append(
            f"of the barriers at {sorted(counts)}, {sorted(arrived)} are arrived at, {sorted(awaited)} awaited"
        )
    return faults if counts else ["the kernel has no barrier from the allocator"]


def masked_scores(ptx):
    """How many of a thread's values may be set to -inf."""
    return len(re.findall(r"selp\.f32\s.*0fFF800000", ptx))

"""Rewrites of a kernel's PTX, for what Triton cannot express.

Each checks that the PTX is as it expects. If a rewrite that the kernel needs finds otherwise, it raises
`RewriteError`: the compile fails, and the call warns and takes the next family. One that only makes the kernel faster
changes what it knows to be safe. If that is nothing it raises `MissedOptimisation`, and the kernel does without it.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from .syncs import needless_syncs

_FIRST_OWN_BARRIER = 6  # of the 16 named barriers; Triton takes those under it
_EVICT_FIRST = "0x12F0000000000000"  # what `createpolicy.fractional.L2::evict_first` gives
_BLOCK_LABEL = re.compile(r"(?!\$L__tmp)[$\w]+:")  # the others only mark lines for a debugger
_REGISTER = re.compile(r"%r\d+")


class RewriteError(RuntimeError):
    """The PTX is not as a rewrite expects it."""


class MissedOptimisation(RewriteError):
    """The PTX is right as it is, but may be slower."""


def _substitute(pattern: str, replacement: str | Callable[[re.Match[str]], str], ptx: str) -> str:
    ptx, count = re.subn(pattern, replacement, ptx)
    if not count:
        raise RewriteError(f"the PTX has no {pattern}")
    return ptx


class ReplicateConsumer(NamedTuple):
    """Lets several warp groups run one copy of the consumer's code.

    Triton compiles a role once for each warp group, and the copies crowd each other out of the instruction cache. So
    the kernel is compiled with one consumer warp group and at most four other warps, and this makes it start with
    more. Each group takes itself for warps 0 to 3, and gets a named barrier of its own. Only the %tid.x that inline
    assembly reads tells them apart. All that comes before the roles split runs once in each group, except that only
    the first group initialises mbarriers.
    """

    warp_groups: int
    consumer_registers: int
    producer_registers: int

    def __call__(self, ptx: str) -> str:
        added = 128 * (self.warp_groups - 1)
        at_launch = (self.warp_groups * self.consumer_registers + self.producer_registers) // (self.warp_groups + 1)
        compiled = int(next(iter(re.findall(r"\.maxnreg (\d+)", ptx)), 0))

        def share_out(found: re.Match[str]) -> str:
            if int(found[1]) > compiled:
                return f"setmaxnreg.inc.sync.aligned.u32 {self.consumer_registers};"
            return f"setmaxnreg.dec.sync.aligned.u32 {self.producer_registers};"

        thread = (
            r"{ .reg .pred consumes; .reg .b32 id; mov.u32 id, %tid.x;"
            rf" setp.lt.u32 consumes, id, {added}; sub.u32 \1, id, {added}; @consumes and.b32 \1, id, 127; }}"
        )
        barrier = (  # the shuffle keeps ptxas from working it out anew at each use
            ".reg .b32 own_barrier; mov.u32 own_barrier, %tid.x; shr.u32 own_barrier, own_barrier, 7;"
            f" add.u32 own_barrier, own_barrier, {_FIRST_OWN_BARRIER};"
            " shfl.sync.idx.b32 own_barrier, own_barrier, 0, 31, -1;"
        )
        init = rf"{{ .reg .pred first; setp.eq.and.u32 first, own_barrier, {_FIRST_OWN_BARRIER}, \1; @first \2 }}"
        ptx = _substitute(r"@(%p\d+) (mbarrier\.init[^;]+;)", init, ptx)
        ptx = _substitute(r"\.reqntid 256\b", f".reqntid {256 + added}", ptx)
        ptx = _substitute(r"\.maxnreg \d+([^{]*\{)", rf".maxnreg {at_launch}\1 {barrier}", ptx)
        ptx = _substitute(r"setmaxnreg\.\w+\.sync\.aligned\.u32\s+(\d+);", share_out, ptx)
        ptx = _substitute(r"mov\.u32\s+(%r\d+), %tid\.x;", thread, ptx)
        ptx = re.sub(r"\bbar(?:rier)?\.sync(?:\.aligned)?\s+0, 128;", "bar.sync own_barrier, 128;", ptx)
        if re.search(r"(?<!@first )(?<!@p )mbarrier\.init", ptx):
            raise RewriteError("the PTX has an mbarrier.init of an unknown form, which every warp group would run")
        if found := re.search(r"%(?:tid(?<! id, %tid)(?<! own_barrier, %tid)|ntid|warpid)", ptx):
            raise RewriteError(f"the PTX reads {found[0]} in an unknown way, which would tell the warp groups apart")
        for name, threads in re.findall(r"bar(?<!\wbar)(?:rier)?\.(?!warp)[\w.]+\s+([^,;]+),?\s*([^;]*);", ptx):
            is_tritons = name.isdecimal() and 0 < int(name) < _FIRST_OWN_BARRIER
            if not (is_tritons or name == "own_barrier") or threads not in ("", "32", "64", "96", "128"):
                raise RewriteError(f"the PTX uses named barrier {name}, which the warp groups would share")
        return ptx


def _without(ptx: str, syncs: list[tuple[int, int]]) -> str:
    if not syncs:
        raise MissedOptimisation("the PTX has no barrier that is known to be needless")
    return "".join(ptx[end:start] for (_, end), (start, _) in itertools.pairwise([(0, 0), *syncs, (len(ptx), 0)]))


def drop_syncs_before_waits(ptx: str) -> str:
    """Triton synchronises the warp group between two waits for an mbarrier, although a wait changes nothing."""
    wait = re.compile(r"(?:\s|//.*|\{|\.reg .*|\.loc\b.*|(?!\$L__BB)[$\w]+:)*mbarrier\.try_wait")
    return _without(ptx, [(start, end) for start, end in needless_syncs(ptx) if wait.match(ptx, end)])


def drop_group_syncs(ptx: str) -> str:
    """Triton synchronises a warp group around most uses of shared memory, even those that the kernel orders itself."""
    return _without(ptx, needless_syncs(ptx))


def share_operands(ptx: str) -> str:
    """Let two WGMMAs that are in flight together read their A operand from the same registers.

    From 3.9 on Triton copies such an operand for each, and its ptxas keeps both copies, spills, and serialises the
    WGMMAs. Values are numbered within each basic block, so an operand is replaced only by one that holds the same.
    """
    lines, shared, numbers = ptx.split("\n"), 0, itertools.count()
    values: defaultdict[str, int] = defaultdict(numbers.__next__)
    in_flight: list[str] = []

    def values_of(operand: str) -> list[int]:
        return [values[register] for register in _REGISTER.findall(operand)]

    for place, line in enumerate(lines):
        if copy := re.fullmatch(r"\s*mov\.b32\s+(%r\d+), (%r\d+);", line):
            values[copy[1]] = values[copy[2]]
            continue
        if mma := re.match(r"\s*wgmma\.mma_async\S+ \{[^}]*\}, \{((?:%r\d+,? ?)+)\}", line):
            if twin := next((operand for operand in in_flight if values_of(operand) == values_of(mma[1])), None):
                lines[place], shared = line[: mma.start(1)] + twin + line[mma.end(1) :], shared + 1
            in_flight.append(twin or mma[1])
        elif "wgmma.wait_group" in line:
            in_flight.clear()
        elif _BLOCK_LABEL.match(line):
            in_flight.clear()
            values.clear()
        for written in re.findall(r"(?:^|;)[^%;]*(?:%p\d+[^%;]*)?(%r\d+(?:[^{};]*\})?)", line):
            values.update({register: next(numbers) for register in _REGISTER.findall(written)})
    if not shared:
        raise MissedOptimisation("the PTX has no two WGMMAs with the same operand")
    return "\n".join(lines)


def evict_first(ptx: str) -> str:
    """Have L2 drop first whatever TMA loads. A KV cache is read once, and would push out lengths and queries."""
    load = r"(@%p\d+ cp\.async\.bulk\.tensor\S+complete_tx::bytes)( [^;]+);"
    hinted = rf"{{ .reg .b64 policy; mov.b64 policy, {_EVICT_FIRST}; \1.L2::cache_hint\2, policy; }}"
    ptx, count = re.subn(load, hinted, ptx)
    if not count:
        raise MissedOptimisation("the PTX has no TMA load of the known form")
    return ptx


def add_descriptors_in_halves(ptx: str) -> str:
    """Add to a WGMMA's matrix descriptor in 32 bits, since ptxas can reorder the 64-bit additions wrongly.

    Triton adds a constant to a 15-bit address. The sum is the same unless its low half carries, as a negative offset's
    does. This rewrite may find nothing: sass.py judges its result.
    """
    writes = Counter(re.findall(r"^\s*(?:@\S+\s+)?[\w.]+\s+(%rd\d+),", ptx, re.MULTILINE))
    addresses = {name for name in re.findall(r"cvt\.u64\.u32\s+(%rd\d+),", ptx) if writes[name] == 1}
    descriptors = {name for mma in re.findall(r"wgmma\.mma_async[^;]+", ptx) for name in re.findall(r"%rd\d+", mma)}

    def in_halves(found: re.Match[str]) -> str:
        descriptor, address, constant = found.groups()
        high, low = divmod(int(constant) % 2**64, 2**32)
        if descriptor not in descriptors or address not in addresses or low + 2**15 > 2**32:
            return found[0]
        add = f"cvt.u32.u64 low, {address}; add.u32 low, low, {low};"
        return f"{{ .reg .b32 low; {add} mov.b64 {descriptor}, {{low, {high}}}; }}"

    return re.sub(r"add\.s64\s+(%rd\d+), (%rd\d+), (-?\d+);", in_halves, ptx)

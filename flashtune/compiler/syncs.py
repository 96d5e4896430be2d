"""Finds, in PTX, the barriers of a warp group that nothing depends on.

Triton puts a barrier between any two uses of shared memory that may overlap. The Hopper kernels order their own
buffers with mbarriers: a warp arrives when it has written or read, and waits before it reads or overwrites. Where no
such handshake lies between two uses, as in a layout conversion or a reduction over warps, the barrier is needed.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

_STATEMENT = re.compile(
    r"[\s{}]*(?://.*|\.[^\n;{]*"  # a comment or a directive
    r"|(?P<label>[$\w]+):(?:\s*\.branchtargets(?P<table>[^;]*))?"
    r"|(?P<guard>@\S+\s+)?(?P<instruction>[a-z][^;]*;))"
)
# The first that matches gives an instruction's kind. Whatever else touches memory is `unknown`, such as a TMA copy or
# an arrival that one thread makes for the whole group.
_KIND = re.compile(
    r"(?P<sync>bar(rier)?\.sync(\.aligned)?\s+\d+, 128;)"
    r"|(?P<barrier>bar(rier)?(\.cta)?\.sync(\.aligned)?\s+[%\w]+(, 128)?;)"
    r"|(?P<arrive>mbarrier\.arrive\S+ _, \[at\+)"  # each warp's own, from kernels/hopper/parts/mbarriers.py
    r"|(?P<wait>mbarrier\.try_wait)"
    r"|(?P<init>mbarrier\.init)"
    r"|(?P<store>st\.shared|stmatrix)"
    r"|(?P<load>ld\.shared|ldmatrix)"
    r"|(?P<mma>wgmma\.mma_async)"
    r"|(?P<drain>cp\.async\.bulk\.(commit|wait)_group)"  # one thread waits for its TMA stores
    r"|(?P<global_load>ld\.global)"
    r"|(?P<branch>(bra|brx\.idx|ret|exit)\b)"
    r"|(?P<unknown>cp\.|call|bar(rier)?\.(?!warp)|(?!(ld|st)\.(param|local))[^;]*\[)"
)
_HANDSHAKE = frozenset({"arrive", "wait"})


class _Step(NamedTuple):
    kind: str
    statement: re.Match[str]


def needless_syncs(ptx: str) -> list[tuple[int, int]]:
    """Their spans in the text. There are none if a branch has no known target, or a barrier is only arrived at."""
    steps = list(_steps(ptx))
    successors = _successors(steps)
    if successors is None or re.search(r"\bbar(?:rier)?\.(?:cta\.)?arrive", ptx):
        return []
    predecessors: list[list[int]] = [[] for _ in steps]
    for n, following in enumerate(successors):
        for successor in following:
            predecessors[successor].append(n)

    def is_needed(n: int) -> bool:
        pairs = product(_reached(steps, predecessors, n), _reached(steps, successors, n))
        return any(_may_race(first, second, before | after) for (first, before), (second, after) in pairs)

    syncs = (n for n, (kind, statement) in enumerate(steps) if kind == "sync" and not statement["guard"])
    return [steps[n].statement.span("instruction") for n in syncs if not is_needed(n)]


def _steps(ptx: str) -> Iterator[_Step]:
    for statement in _STATEMENT.finditer(ptx):
        if statement["label"]:
            yield _Step("label", statement)
        elif found := _KIND.match(statement["instruction"] or ""):
            is_uncertain = statement["guard"] and found.lastgroup in ("barrier", "wait")
            yield _Step("unknown" if is_uncertain else str(found.lastgroup), statement)


def _successors(steps: list[_Step]) -> list[list[int]] | None:
    """Inline assembly uses a label many times, and means the nearest."""
    places = defaultdict(list)
    for n, step in enumerate(steps):
        places[step.statement["label"]].append(n)
    successors = []
    for n, (kind, statement) in enumerate(steps):
        named = (statement["instruction"] if kind == "branch" else statement["table"]) or ""
        labels = re.findall(r"[\s,]([$\w]+)", named)
        if not all(label in places for label in labels):
            return None
        goes_on = (statement["guard"] or not named) and n + 1 < len(steps)
        jumps = [min(places[label], key=lambda place: abs(place - n)) for label in labels]
        successors.append([*jumps, n + 1] if goes_on else jumps)
    return successors


def _reached(steps: list[_Step], edges: list[list[int]], start: int) -> set[tuple[str, frozenset[str]]]:
    """The kinds on every path up to a barrier that stays or a handshake, each with the parts of one that it passed."""
    pending, seen = [(n, frozenset[str]()) for n in edges[start]], set()
    while pending:
        n, passed = state = pending.pop()
        if state not in seen and steps[n].kind != "barrier" and passed != _HANDSHAKE:
            seen.add(state)
            pending += [(neighbour, passed | _HANDSHAKE & {steps[n].kind}) for neighbour in edges[n]]
    return {(steps[n].kind, passed) for n, passed in seen if steps[n].kind not in ("label", "branch", "sync")}


def _may_race(first: str, second: str, between: frozenset[str]) -> bool:
    """Two stores in a row are taken to fill two parts of a buffer."""
    if between == _HANDSHAKE:
        return False
    if first == "init":
        return second not in ("init", "store")
    if second == "arrive":  # each warp arrives for what it did itself
        return first in ("drain", "unknown") and not between
    if first == "arrive" or second in ("wait", "drain"):
        return False
    if "unknown" in (first, second):
        return True
    if first == "store":
        return second == "load" or (second == "mma" and not between)
    return first in ("load", "mma", "drain") and second in ("store", "init") and "wait" not in between

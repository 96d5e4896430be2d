"""What each problem would run on a card, and what that takes of it. Kernels are compiled, never launched."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import wait
from contextlib import closing, suppress
from typing import Any

from ..compiler.compile import Binary
from ..compiler.resources import resources_of
from ..core.device import Device
from ..core.errors import FlashtuneError
from ..core.plan import Launch
from ..core.problem import Problem
from ..measure.bounds import HOST, REMEDIES, gpu_bound
from ..runtime.describe import call_of
from ..runtime.dispatch import first_candidate, select
from ..store.codec import problem_to_json
from .building import Builder
from .space import all_candidates

_LAUNCH_US = 10  # about what an eager call costs the host


def compile_ahead(problems: Collection[Problem], device: Device, on_each: Callable[[str], None]) -> None:
    """Fills Triton's cache on all cores with what these problems would run. A failure shows when one is selected."""
    started = {}
    with closing(Builder(threading.Event())) as builder:
        for problem in problems:
            call = call_of(problem)
            with suppress(FlashtuneError):
                kernel, config = first_candidate(call, device)
                started[problem] = builder.submit(kernel, call, config, device)
        for problem in problems:
            wait(started.get(problem, ()))
            on_each(str(problem))


def _tiles(launch: Launch) -> int:
    """A persistent kernel has fewer programs than tiles."""
    return next((argument.tiles for argument in launch.arguments if hasattr(argument, "tiles")), launch.programs)


def _describe(launch: Launch, binary: Binary, device: Device) -> dict[str, Any]:
    resources = resources_of(launch, binary)
    resident = resources.blocks_per_sm(device)
    waves = round(_tiles(launch) / (device.sms * resident), 2)
    described = {"name": binary.name, "main": bool(launch.label), **resources._asdict()}
    return described | {"blocks_per_sm": resident, "tiles": _tiles(launch), "waves": waves}


def inspect(problem: Problem, device: Device) -> dict[str, Any]:
    """Describes what a problem would run, as JSON. Raises FlashtuneError if no kernel can run the problem."""
    selection = select(call_of(problem), device)
    match, compiled = selection.match, zip(selection.plan.launches, selection.binaries, strict=True)
    launches = [_describe(launch, binary, device) for launch, binary in compiled]
    tuned = match.entry if match and match.exact else None
    chosen = next(one for one in all_candidates(problem, device) if one.choice == selection.choice)
    time_us = tuned.time_us if tuned else chosen.estimate_us(device)
    tiles = max(launch["tiles"] for launch in launches if launch["main"])
    bound = HOST if time_us < _LAUNCH_US else gpu_bound(problem, device, tiles)
    return {
        "problem": problem_to_json(problem),
        **selection.described(),
        "borrowed_from": match.card if match and match.card != device.name else None,
        "launches": launches,
        "bound": bound,
        "remedy": REMEDIES[bound],
        "time_us": tuned.time_us if tuned and tuned.measured else None,
        "pytorch_us": (tuned and tuned.pytorch_us) or None,
        "trials": dict(tuned.trials if tuned else ()),
        "rejected": tuned.rejected if tuned else (),
    }

"""Chooses a kernel and a config for a call: from a profile if one fits, else the default for the card."""

import functools
import importlib
import os
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..compiler.binary import Binary
from ..compiler.compile import is_compiled
from ..compiler.executable import UnusableError, compile_plan, make_executable
from ..compiler.signature import map_leaves
from ..core.call import Call
from ..core.device import Device
from ..core.errors import FlashtuneError, FlashtuneWarning, HostError, brief, warn_once
from ..core.kernel import Choice, Kernel
from ..core.plan import Plan, Pointer
from ..core.problem import Problem
from ..core.profile import Entry
from ..core.sizes import is_among
from ..hardware.cards import INTERPRETER
from ..hardware.cuda import cuda_device
from ..hardware.emulation import planned_device
from ..kernels.common.head_splits import is_starved
from ..kernels.common.numerics import INTERPRETED
from ..kernels.portable.append import plan_append
from ..kernels.registry import is_stale, kernels_for
from ..store.files import user_directory
from ..store.lookup import Match, matches, profiles_for
from ..store.migration import predates

OnMiss = Callable[[], None] | None  # called before a plan is compiled that the cache lacks
_broken: dict[tuple[Any, ...], str] = {}  # variants that failed to compile, and why


class Selection(NamedTuple):
    choice: Choice
    plan: Plan
    binaries: list[Binary]
    match: Match | None  # None for the default
    passed_over: dict[str, str]  # why each preferred kernel was not taken

    def described(self) -> dict[str, Any]:
        """As `explain` gives it."""
        match = self.match
        return {
            "kernel": self.choice.kernel,
            "config": dict(self.choice.settings),
            "source": "default" if match is None else "exact" if match.exact else "nearest",
            "profile": match and str(match.path),
            "tuned_for": match and str(match.entry.problem),
            "estimated": match is not None and not match.entry.measured,
            "stale": match is not None and is_stale(match.entry),
            "passed_over": self.passed_over,
        }


def device_of(where: torch.device) -> Device:
    return planned_device(cuda_device(where.index)) if where.type == "cuda" else INTERPRETER


def barred_families() -> list[str]:
    """Those above the one that FLASHTUNE_KERNELS names."""
    highest = os.environ.get("FLASHTUNE_KERNELS", "").strip()
    if not highest:
        return []
    root = importlib.import_module("..kernels", __package__)
    folders = (module.name for module in pkgutil.iter_modules(root.__path__) if module.ispkg)
    packages = {name: importlib.import_module(f"{root.__name__}.{name}") for name in folders}
    priorities = {name: package.PRIORITY for name, package in packages.items() if hasattr(package, "PRIORITY")}
    if highest.lower() not in priorities:
        names = " or ".join(priorities)
        raise FlashtuneError(f"FLASHTUNE_KERNELS is {highest!r}; expected {names}, or unset it for the fastest")
    return [name for name, priority in priorities.items() if priority > priorities[highest.lower()]]


def usable_kernels(problem: Problem, device: Device) -> list[Kernel]:
    """The kernels of the problem's pass that the card and FLASHTUNE_KERNELS allow, the preferred one first."""
    barred, kernels = barred_families(), kernels_for(device, problem.operation)
    if not kernels:
        found = f"{device.name} has {device.capability / 10}"
        raise FlashtuneError(f"flashtune needs compute capability 8.0 or later; {found}")
    return [kernel for kernel in kernels if kernel.family not in barred]


def able_kernels(call: Call, device: Device) -> list[Kernel]:
    return [kernel for kernel in usable_kernels(call.problem, device) if not kernel.refusal(call, device)]


def in_default_order(kernels: Iterable[Kernel], problem: Problem, device: Device) -> list[Kernel]:
    return sorted(kernels, key=lambda kernel: bool(kernel.drawback(problem, device)))


def select(
    call: Call, device: Device, forced: Choice | None = None, use_profiles: bool = True, on_miss: OnMiss = None
) -> Selection:
    """Never launches or synchronises. It compiles, since only that shows whether a config fits."""
    problem = call.problem
    every, kernels = kernels_for(device, problem.operation), usable_kernels(problem, device)
    refusals = {kernel.name: "FLASHTUNE_KERNELS rules it out" for kernel in every if kernel not in kernels}
    refusals |= {kernel.name: refusal for kernel in kernels if (refusal := kernel.refusal(call, device))}
    able = {kernel.name: kernel for kernel in kernels if kernel.name not in refusals}

    for kernel, config, match in _candidates(call, device, able, forced, use_profiles):
        variant = kernel.name, device.capability, problem.dtype, problem.head_dim, problem.features, problem.fingerprint
        if variant in _broken:
            refusals[kernel.name] = _broken[variant]
            continue
        plan = kernel.plan(call, config, device)
        if on_miss and not all(is_compiled(launch, device.capability, device.runs_on) for launch in plan.launches):
            on_miss()
        try:
            binaries = [] if INTERPRETED else compile_plan(plan, device)
        except UnusableError as error:
            refusals[kernel.name] = f"its config {error}"
            continue
        except (HostError, FlashtuneWarning):  # a warning arrives here if the program turns warnings into errors
            raise
        except Exception as error:
            if kernel is kernels[-1] or forced:
                raise
            refusals[kernel.name] = _broken[variant] = f"it does not compile on this Triton ({brief(error)})"
            warn_once(kernel.family, f"{kernel.name}: {_broken[variant]}; using the portable kernel.")
            continue
        preferred = {other.name: other.drawback(problem, device) for other in every[: every.index(kernel)]}
        reasons = {
            name: refusals.get(name, why or "the profile has this one as faster") for name, why in preferred.items()
        }
        return Selection(Choice.of(kernel, config), plan, binaries, match, reasons)
    reasons_text = "; ".join(f"{name}: {reason}" for name, reason in refusals.items())
    raise FlashtuneError(f"no kernel can run {problem} on {device.name}: {reasons_text or 'no such config'}")


def first_candidate(call: Call, device: Device) -> tuple[Kernel, Any]:
    """What `select` takes, if it compiles and fits."""
    able = {kernel.name: kernel for kernel in able_kernels(call, device)}
    for kernel, config, _ in _candidates(call, device, able, None, True):
        return kernel, config
    raise FlashtuneError(f"no kernel can run {call.problem} on {device.name}")


def with_decode(prefill: Selection, call: Call, device: Device, use_profiles: bool, on_miss: OnMiss) -> Selection:
    """A serving step's two passes as one plan, under the forward pass's name. `call` is the decode pass's."""

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, Pointer) or leaf.view.buffer != "scratch":
            return leaf
        return replace(leaf, view=leaf.view._replace(offset=leaf.view.offset + prefill.plan.scratch_bytes))

    decode = select(replace(call, shares_sms=prefill.plan.fills_idle_sms), device, None, use_profiles, on_miss).plan
    decode.launches = [launch._replace(arguments=map_leaves(moved, launch.arguments)) for launch in decode.launches]
    (listing, forward, after), (before, split_kv, combine) = prefill.plan.around_main(), decode.around_main()
    launches = listing + before + split_kv + forward + after + combine
    plan = Plan(launches, prefill.plan.scratch_bytes + decode.scratch_bytes)
    return prefill._replace(plan=plan, binaries=select_plan(prefill.choice, plan, device).binaries)


def select_append(call: Call, device: Device, length: int, interleaved: bool) -> Selection:
    usable_kernels(call.problem, device)  # raises for a card that is too old
    return select_plan(Choice("portable.append", ()), plan_append(call, device, length, interleaved), device)


def select_plan(choice: Choice, plan: Plan, device: Device) -> Selection:
    """For a kernel that has no configs."""
    return Selection(choice, plan, [] if INTERPRETED else compile_plan(plan, device), None, {})


def launcher(selection: Selection, device: Device, where: torch.device) -> Callable[[dict[str, torch.Tensor]], None]:
    if not INTERPRETED:
        return make_executable(selection.plan, device, where, selection.binaries)
    from ..cpu.interpreter import interpret  # it needs numpy

    return functools.partial(interpret, selection.plan)


def fitting_matches(problem: Problem, device: Device) -> Iterator[Match]:
    """The stored entries that apply to a problem, best first.

    An entry applies only if both problems have the same default kernel, and the same default configs of that and of
    its own kernel. Where those differ, as when only one has enough tiles to fill the card, the best configs differ too.
    Nor does a backward pass that can do without splitting its heads speak for one that cannot.
    """
    named = {kernel.name: kernel for kernel in kernels_for(device, problem.operation)}
    own_default = functools.cache(lambda kernel: _default(kernel, problem, device))
    for match in matches(_rounded(problem, device), device):
        kernel = named.get(match.entry.choice.kernel)
        if kernel is not None and _stored_default(kernel, match.entry.problem, device) == own_default(kernel):
            yield match._replace(exact=match.exact and match.entry.problem == problem)


def stored_entries(device: Device) -> list[Entry]:
    return [entry for _, profile in profiles_for(device, user_directory()) for entry in profile.entries]


def _rounded(problem: Problem, device: Device) -> Problem:
    """A size that no entry has counts as the middle of its half octave, so that like lengths share their entries."""
    stored, sizes = [entry.problem for entry in stored_entries(device)], {}
    for name in ("batch", "queries", "keys"):
        size = getattr(problem, name)
        is_exact = is_among(size, {getattr(other, name) for other in stored}) or size < 4
        sizes[name] = int(size) if is_exact else round(2 ** ((size * size).bit_length() / 2 - 0.25))
    return replace(problem, **sizes)  # type: ignore[arg-type]


def _default(kernel: Kernel, problem: Problem, device: Device) -> list[Any]:
    kernels = kernels_for(device, problem.operation)
    drawbacks = [other.drawback(problem, device) for other in kernels]
    beat_the_default = kernel is not kernels[0] and not drawbacks[0] and problem.item_bytes == 2
    compared = [kernel, kernels[0]] if beat_the_default else [kernel]
    configs = [one.configs(problem, device)[:1] for one in compared]
    return [*drawbacks, *configs, is_starved(problem, device)]


_stored_default = functools.lru_cache(512)(_default)


def _candidates(
    call: Call, device: Device, kernels: dict[str, Kernel], forced: Choice | None, use_profiles: bool
) -> Iterator[tuple[Kernel, Any, Match | None]]:
    """A stored config counts only if its kernel offers it for this problem, so no profile can make a call wrong."""
    is_invariant = call.invariant and not forced
    problem = call.problem.in_any_batch("cache_seqlens" in call.views) if is_invariant else call.problem

    @functools.cache
    def offered(kernel: Kernel) -> dict[Choice, Any]:
        return {Choice.of(kernel, config): config for config in kernel.configs(problem, device)}

    defaults = in_default_order((kernel for kernel in kernels.values() if not kernel.leads), problem, device)
    for leader in (kernel for kernel in kernels.values() if kernel.leads and not forced):
        yield from ((leader, config, None) for config in offered(leader).values())
    fitting = fitting_matches(problem, device) if use_profiles and defaults else ()
    stored = (match for match in fitting if not predates(match.entry, defaults[0].family))
    for choice, match in [(forced, None)] if forced else ((match.entry.choice, match) for match in stored):
        kernel = kernels.get(choice.kernel)
        if kernel is not None and choice in offered(kernel):
            yield kernel, offered(kernel).pop(choice), match
    for kernel in [] if forced else defaults:
        for config in offered(kernel).values():
            yield kernel, config, None

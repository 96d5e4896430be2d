"""Fills the kernel cache for a list of calls, for `flashtune compile` and for `flashtune tune -- COMMAND`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from ..compiler.binary import Binary, cache_folder
from ..core.call import Call
from ..core.device import Device
from ..core.errors import FlashtuneError, HostError
from ..core.problem import Problem
from ..runtime.ahead import start_all
from ..runtime.describe import call_of, decode_call, input_layouts
from ..runtime.dispatch import select
from ..runtime.request import Options
from ..trace.summary import Row
from .output import progress


def traced_calls(rows: Sequence[Row]) -> list[Call]:
    """Those that flashtune ran, with their real strides."""
    return [layout.call for row in rows if not row.problem.refusal() for layout in row.layouts]


def likely_layouts(problem: Problem) -> Iterator[Call]:
    """A problem does not tell a mask's dtype, whether a cache comes with lengths, or which interface is called."""
    usual = input_layouts(problem)
    layouts = [usual]
    if mask := usual.get("attn_mask"):
        layouts = [usual | {"attn_mask": mask._replace(dtype=dtype)} for dtype in ("bool", problem.dtype)]
    elif "cache_seqlens" in usual and not (problem.page_size or problem.draft):
        layouts.append({name: view for name, view in usual.items() if name != "cache_seqlens"})
    for inputs in layouts:
        if problem.pass_ == "double_backward":
            for pass_ in ("backward", "jvp"):
                yield from likely_layouts(problem.in_pass(pass_))
        if problem.pass_ != "backward":
            yield call_of(problem, inputs)
            continue
        has_bias = problem.mask == "dense" and inputs["attn_mask"].dtype != "bool"
        options = Options(training=True, wants_lse=problem.sinks, mask_gradient=has_bias)
        yield call_of(problem.in_pass("forward"), inputs, options)
        yield from (replace(call_of(problem, inputs, options), top_left=top_left) for top_left in (False, True))


def fill_cache(calls: Sequence[Call], device: Device) -> tuple[list[str], list[str]]:
    """Gives the name of each binary that is now in the cache, and the errors of the calls that no kernel takes."""
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
    if not os.access(cache_folder(), os.W_OK):
        raise HostError(f"cannot write to {cache_folder()}; set TRITON_CACHE_DIR to a writable folder")
    calls = [*calls, *filter(None, map(decode_call, calls))]
    jobs, binaries = start_all(calls, device), set[Binary]()

    def compile_for(call: Call) -> str | None:
        """Selecting also compiles the next config, if the first does not fit the card."""
        try:
            binaries.update(select(call, device).binaries)
        except HostError:
            raise
        except FlashtuneError as error:
            return str(error)
        return None

    with progress("compiling", len(jobs)) as advance:
        for job in jobs:
            compile_for(job.call)
            advance(job.launch().name)
    errors = dict.fromkeys(filter(None, map(compile_for, calls)))
    return sorted(binary.name for binary in binaries), [*errors]

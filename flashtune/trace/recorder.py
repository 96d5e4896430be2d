"""Counts and times attention calls inside the traced process.

Each call is one line in this process's log, written at once, so a process that is killed loses nothing. A sample
of the calls is timed with CUDA events, which are read only once they have passed.
"""

import atexit
import functools
import json
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from ..core.device import Device
from ..core.problem import Problem
from ..hardware.cuda import cuda_device, uuid_of
from ..hardware.emulation import planned_device
from ..integrations import switch
from ..program import TRACE_VARIABLE
from ..runtime import routes
from .lengths import MOST_LENGTHS, kind_of, rounded_up
from .log import Log
from .operations import WRITTEN
from .sites import Site, call_site
from .steps import sampled_step
from .summary import SPIN_US

_ALWAYS_TIMED, _OFTEN_TIMED = 24, 256
_OFTEN, _SELDOM = 17, 131  # one call in so many. They are primes, so that every layer has its turn.
_SPIN_CYCLES = 2000 * SPIN_US

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Reader = Callable[[], Tensor]


class Readers(NamedTuple):
    """What a sampled call's tensors can tell."""

    lengths: Reader | None = None  # gives (2, batch): the real queries and keys of each sequence
    density: Reader | None = None  # of a BlockMask
    mask: Reader | None = None  # from readers.py
    sharing: Reader | None = None  # gives the number of pages that have no reader, one, two and so on


def never_raises(function: Callable[Parameters, Result]) -> Callable[Parameters, Result | None]:
    """Gives None in place of an exception. A bad call or a CUDA error is for the program itself to run into."""

    @functools.wraps(function)
    def guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result | None:
        try:
            return function(*args, **kwargs)
        except Exception:
            return None

    return guarded


def _describe(where: torch.device) -> dict[str, Any]:
    if where.type != "cuda":
        return {"device": None}
    device = planned_device(cuda_device(where.index))
    return {"device": {one.name: getattr(device, one.name) for one in fields(Device)}, "uuid": uuid_of(where.index)}


@dataclass
class Shape:
    number: int
    problem: Problem
    where: torch.device
    turns: list[int]  # one count, which the shapes of a group share
    via: str
    introduction: str  # the line of the log that describes it
    log: Log | None = None  # the one that has that line; a forked process starts another
    noted: set[Any] = field(default_factory=set)  # the layouts and the sites that are in the log

    @property
    def is_sampled(self) -> bool:
        """Whether the next call is looked at more closely: its line of the program, its time or its mask."""
        turn = self.turns[0]
        return turn % _SELDOM == 0 or (turn <= _OFTEN_TIMED and (turn <= _ALWAYS_TIMED or turn % _OFTEN == 0))


class _Sample(NamedTuple):
    start: Any  # None if the call is not timed
    end: Any  # None on the CPU
    readings: dict[str, Tensor]
    was_idle: bool | None  # whether the GPU had run out of work


_quoted = functools.lru_cache(1024)(json.dumps)


class Watch:
    """A context around one call. A call that raises is not counted, and neither is one whose `shape` is None."""

    def __init__(self, shape: Shape | None, readers: Callable[[], Readers] = Readers) -> None:
        self._shape, self._readers = shape, readers
        self._sample: _Sample | None = None
        self._site: Site | None = None
        self._own_seconds = 0.0

    def __enter__(self) -> None:
        if self._shape and self._shape.is_sampled:
            entered = time.perf_counter()
            self._site, self._sample = call_site(), recorder.start_sample(self._shape, self._readers)
            self._own_seconds = time.perf_counter() - entered

    def __exit__(self, error: Any = None, *_: Any) -> None:
        # Checkpointing ends a recomputation with an exception, after the kernel has run.
        if self._shape and (error is None or error.__name__ == "_StopRecomputationError"):
            recorder.count(self._shape, self._sample, self._site, self._own_seconds)


@routes.hidden_from_dynamo
def before_backward(shape: Shape, is_timed: bool, _: Any) -> None:
    """The pre-hook of an autograd node. `is_timed` says that this one node makes the whole backward pass."""
    if torch.compiler.is_compiling():  # Compiled autograd traces hooks.
        return
    if is_timed and shape.is_sampled:
        (watch := Watch(shape)).__enter__()
        node: Any = torch._C._current_autograd_node()

        @routes.hidden_from_dynamo
        def after(*_: Any) -> None:
            handle.remove()
            watch.__exit__()

        handle = node.register_hook(after)
    else:
        recorder.count(shape)


class Recorder:
    def __init__(self) -> None:
        self._folder = os.environ.get(TRACE_VARIABLE)
        self._shapes: dict[tuple[Any, ...], Shape] = {}
        self._lengths_met: Counter[tuple[Any, ...]] = Counter()
        self._group_turns: dict[tuple[Any, ...], list[int]] = {}
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._collect, wait=True)

    def _reset(self) -> None:
        self._log = Log(self._folder) if self._folder else None
        self._pending: deque[tuple[Shape, _Sample]] = deque()
        self._resumed = 0.0  # when the program last had control back
        self._lock = threading.RLock()

    @never_raises
    def write(self, *record: Any) -> None:
        self._append(json.dumps(record))

    def _append(self, line: str) -> None:
        if self._log:
            with self._lock:
                self._log.append(line)

    @never_raises
    def shape(self, problem: Problem, via: str, where: torch.device) -> Shape:
        """Ever-changing lengths are sampled as a group, or each of their calls would be among a shape's first."""
        with self._lock:
            if (shape := self._shapes.get((problem, via, where))) is None:
                self._lengths_met[kind := (kind_of(problem), via, where)] += 1
                is_grouped = self._lengths_met[kind] > MOST_LENGTHS
                turns = self._group_turns.setdefault((rounded_up(problem), via, where), [0]) if is_grouped else [0]
                number, about = len(self._shapes), {"via": via, "switched": switch.is_on(), **_describe(where)}
                introduction = json.dumps(["shape", number, asdict(problem), about])
                shape = self._shapes[problem, via, where] = Shape(number, problem, where, turns, via, introduction)
            self._introduce(shape)
            return shape

    def _introduce(self, shape: Shape) -> None:
        if shape.log is not self._log:
            self._append(shape.introduction)
            shape.log = self._log

    @never_raises
    def note_layout(self, shape: Shape, bound: Any) -> None:
        """What flashtune ran, with its real strides."""
        if (layout := (*bound.call.views.values(), bound.call.invariant)) not in shape.noted:
            shape.noted.add(layout)
            self.write("layout", shape.number, asdict(bound.call), bound.choice, bound.passed_over)

    def note_math(self, shape: Shape) -> None:
        """The program has asked for PyTorch's math back end."""
        if "math" not in shape.noted:
            shape.noted.add("math")
            self.write("math", shape.number)

    @never_raises
    def count(
        self, shape: Shape, sample: _Sample | None = None, site: Site | None = None, own_seconds: float = 0
    ) -> None:
        """The log gets the time that the program spent on the host since the last call, without `own_seconds`."""
        if sample is not None and sample.end is not None:  # first, or the log's write would count as GPU time
            sample.end.record(torch.cuda.current_stream(shape.where))
        host_us = int(1e6 * (time.perf_counter() - own_seconds - self._resumed))  # floats are slow to format
        self._introduce(shape)
        line = _quoted(site.line) if site else '""'
        self._append(f'["call",{shape.number},{line},{time.time_ns() // 10**6}e-3,{host_us}e-6]')
        if site and site.caller and site not in shape.noted:
            shape.noted.add(site)
            self.write("caller", shape.number, site.caller, site.callers_line)
        shape.turns[0] += 1
        if sample is not None:
            self._pending.append((shape, sample))
            self._collect()
        self._resumed = time.perf_counter()

    @never_raises
    def start_sample(self, shape: Shape, readers: Callable[[], Readers]) -> _Sample | None:
        """The first call of a shape is not timed, since it may compile; nor that of a group."""
        turn, where, on_gpu = shape.turns[0], shape.where, shape.where.type == "cuda"
        if on_gpu and torch.cuda.is_current_stream_capturing():
            return None
        is_timed = on_gpu and turn > 0 and shape.via != WRITTEN
        is_steady = on_gpu and turn > _ALWAYS_TIMED  # before that, the last call's spin is still running
        was_idle = torch.cuda.current_stream(where).query() if is_steady else None
        wanted = {
            "lengths": is_timed or shape.problem.page_size > 0,
            "density": True,
            "mask": turn < 3 or turn % _SELDOM == 0,
            "sharing": True,
        }
        wanted["mask"] |= shape.via == WRITTEN  # Only a few of its calls have a reader.
        taken = {name: reader for name, reader in readers()._asdict().items() if reader and wanted[name]}
        readings = {name: reader().to("cpu", non_blocking=True) for name, reader in taken.items()}
        start, end = (torch.cuda.Event(enable_timing=True) if on_gpu else None for _ in range(2))
        if start is None or not is_timed:
            return _Sample(None, end, readings, was_idle) if readings or is_steady else None
        with torch.cuda.device(where):
            torch.cuda._sleep(_SPIN_CYCLES)  # or an idle GPU would count the host's time for the launch
        start.record(torch.cuda.current_stream(where))
        return _Sample(start, end, readings, was_idle)

    @never_raises
    def _collect(self, wait: bool = False) -> None:
        with self._lock:
            while self._pending:
                shape, sample = self._pending[0]
                if sample.end is not None:
                    if not (wait or sample.end.query()):
                        return
                    sample.end.synchronize()
                self._pending.popleft()
                self._write_sample(shape.number, shape.problem, sample)

    def _write_sample(self, number: int, problem: Problem, sample: _Sample) -> None:
        readings = sample.readings
        lengths = readings["lengths"].T.tolist() if "lengths" in readings else None
        if "density" in readings:
            problem = replace(problem, density=float(readings["density"]))
            self.write("density", number, problem.density)
        if "mask" in readings:
            is_causal, is_padding, *tokens = readings["mask"].tolist()
            kind = "padding" if is_padding else "causal" if is_causal else "other"
            self.write("mask", number, kind, [count / problem.keys for count in tokens])
        if lengths is not None and "sharing" in readings:
            step = sampled_step(problem, lengths, readings["sharing"].tolist())
            problem = replace(problem, shared=step.shared)
            self.write("step", number, step)
        if sample.was_idle is not None:
            self.write("idle", number, sample.was_idle)
        if sample.start is not None:
            work = (problem.flops, problem.bytes_moved) if lengths is None else problem.useful_work(lengths)
            self.write("time", number, 1e3 * sample.start.elapsed_time(sample.end), *work)


recorder = Recorder()  # this process's

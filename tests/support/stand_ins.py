"""Benchmarkers that misbehave on purpose. They run in real worker processes, which import this module."""

import ctypes
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from flashtune.core.problem import Problem
from flashtune.hardware.cards import INTERPRETER
from flashtune.measure.timing import Timing


@dataclass(frozen=True)
class Scripted:
    """The nth distinct candidate meets the nth fate: a time in microseconds, or a mishap. Trials go to `log`."""

    log: Path
    fates: tuple
    noise: float = 0.001
    glances: float = 0.0

    def refusal(self, problem):
        return "it needs too much memory" if problem.batch > 1000 else None

    def tried(self):
        return self.log.read_text().splitlines() if self.log.exists() else []

    def fate(self, choice):
        order = list(dict.fromkeys(line.partition("|")[2] for line in self.tried()))
        return self.fates[min(order.index(str(choice)), len(self.fates) - 1)]

    def glance(self, problem, choice):
        return self.glances

    def trial(self, problem, choice, baseline):
        with self.log.open("a") as log:
            log.write(f"{problem}|{choice}\n")
        fate = self.fate(choice)
        if fate == "abort":
            os.abort()
        if fate == "bad memory":
            ctypes.string_at(0)
        if fate == "hang" or (fate == "hang once" and len(self.tried()) == len(set(self.tried())) == 3):
            time.sleep(600)
        if fate == "raise":
            raise RuntimeError("illegal instruction")
        return 50.0 if fate == "hang once" else fate

    def speedup(self, problem, choice):
        return 1.5

    def final(self, problem, choices):
        fates = {choice: self.fate(choice) for choice in choices}
        return {c: Timing(50.0 if fate == "hang once" else fate, self.noise) for c, fate in fates.items()}, []


def skip_compiling(set_attribute=setattr):
    from flashtune.tune.building import Build, Builder

    set_attribute(Builder, "submit", lambda *_: [])
    set_attribute(Builder, "build", lambda *_: Build(None, 0))


def small(batch=1):
    return Problem("forward", "bfloat16", batch, 8, 8, 1024, 1024, 64, 64)


if __name__ == "__main__":
    from stand_ins import Scripted as Importable

    from flashtune.tune.job import Job, Target

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    skip_compiling()
    benchmarker = Importable(Path(sys.argv[1]), (100.0, 90.0, "hang once", 95.0))
    Job([small(1), small(2)], force=True).run([Target(INTERPRETER, benchmarker)])

"""Measures the tuner against `--exhaustive` on a GPU, on problems that no bundled profile has.

    python benchmarks/tuner_quality.py [PART PARTS]

The tuner starts from an empty cache, and the exhaustive search may use Triton's usual one and times no PyTorch.
Both picks and the default are timed in turn at the end. Under FLASHTUNE_EMULATE it measures that card's kernels.
"""

import os
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import geometric_mean
from unittest import mock

from report import Row, report


def measure(part: int = 0, parts: int = 1) -> Row:
    from flashtune.core.kernel import Choice
    from flashtune.core.profile import Profile
    from flashtune.hardware.cuda import cuda_device
    from flashtune.hardware.emulation import planned_device
    from flashtune.store import files
    from flashtune.tune.benchmarker import Benchmarker
    from flashtune.tune.job import Job, Target
    from flashtune.tune.search import Search
    from flashtune.tune.space import all_candidates
    from flashtune.worker import Worker
    from flashtune.workloads.file import read_workloads

    problems = list(read_workloads(Path(__file__).parent / "unbundled.yaml").problems)[part::parts]
    device, benchmarker = planned_device(cuda_device(0)), Benchmarker(0)

    def picks(exhaustive: bool) -> list[Choice]:
        with mock.patch.object(files, "update", return_value=Profile(device)):  # an emulated card has no profile
            outcomes = Job(problems, exhaustive=exhaustive).run([Target(device, benchmarker)])[device]
        assert all(outcome.entry for outcome in outcomes), [outcome.reason for outcome in outcomes]
        return [outcome.entry.choice for outcome in outcomes]

    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache):
        began = time.monotonic()
        quick = picks(False)
        seconds, losses, gains = (time.monotonic() - began) / len(problems), [], []
    with closing(Worker(Benchmarker.__module__)) as worker, mock.patch.object(Search, "_speedup", return_value=0.0):
        worker.start()
        for problem, ours, best in zip(problems, quick, picks(True), strict=True):
            default = all_candidates(problem, device)[0].choice
            timings, _ = worker.call(120, benchmarker.final, problem, list({default, ours, best}))
            losses.append(timings[ours].microseconds / timings[best].microseconds)
            gains.append(timings[default].microseconds / timings[ours].microseconds)
            print(f"{problem}: {ours} takes {losses[-1]:.3f} of the time of {best}", file=sys.stderr)
    figures = {"over exhaustive": geometric_mean(losses), "worst": max(losses)}
    figures |= {"gain": geometric_mean(gains), "best": max(gains)}
    return {"card": device.name, "seconds a problem": round(seconds, 1), **{k: round(x, 3) for k, x in figures.items()}}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FLASHTUNE_PROFILE_DIR"] = folder
        caption = "The picks' time over `--exhaustive`'s, and their gain over the defaults: geometric means."
        report(caption, [measure(*map(int, sys.argv[1:]))])

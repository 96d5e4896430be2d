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


def main(part=0, parts=1):
    from flashtune.core.profile import Profile
    from flashtune.hardware.cuda import cuda_device
    from flashtune.hardware.emulation import planned_device
    from flashtune.store import files
    from flashtune.tune.benchmarker import Benchmarker
    from flashtune.tune.job import Job, Target
    from flashtune.tune.search import Search
    from flashtune.tune.space import all_candidates
    from flashtune.tune.worker import Worker
    from flashtune.workloads.file import read_workloads

    problems = list(read_workloads(Path(__file__).parent / "unbundled.yaml").problems)[part::parts]
    device, benchmarker = planned_device(cuda_device(0)), Benchmarker(0)

    def picks(exhaustive):
        with mock.patch.object(files, "update", return_value=Profile(device)):  # an emulated card has no profile
            outcomes = Job(problems, exhaustive=exhaustive).run([Target(device, benchmarker)])[device]
        assert all(outcome.entry for outcome in outcomes), [outcome.reason for outcome in outcomes]
        return [outcome.entry.choice for outcome in outcomes]

    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache):
        began = time.monotonic()
        quick = picks(False)
        seconds, losses, gains = (time.monotonic() - began) / len(problems), [], []
    print(f"{device.name}: tuned in {seconds:.1f} s a problem")
    with closing(Worker(Benchmarker.__module__)) as worker, mock.patch.object(Search, "_speedup", return_value=0.0):
        worker.start()
        for problem, ours, best in zip(problems, quick, picks(True), strict=True):
            default = all_candidates(problem, device)[0].choice
            timings, _ = worker.call(120, benchmarker.final, problem, list({default, ours, best}))
            losses.append(timings[ours].microseconds / timings[best].microseconds)
            gains.append(timings[default].microseconds / timings[ours].microseconds)
            print(f"{losses[-1]:.3f} of exhaustive's time, {gains[-1]:.3f}x the default's speed: {problem}")
            if ours != best:
                print(f"    {ours}, against {best}")
    print(f"{device.name}: {geometric_mean(losses):.3f} of exhaustive's time, and {max(losses):.3f} at worst")
    print(f"{geometric_mean(gains):.3f}x the defaults' speed, and {max(gains):.3f}x at most")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FLASHTUNE_PROFILE_DIR"] = folder
        main(*map(int, sys.argv[1:]))

"""A kernel that compiles in a moment, and a program that needs no torch: `tiny_kernel.py MODE NUMBER...`."""

import hashlib
import multiprocessing
import sys
import time

import triton
import triton.language as tl

from flashtune.compiler.compile import compile_launch
from flashtune.compiler.workers import Job, Workers
from flashtune.core.call import View
from flashtune.core.plan import Constant, Launch, Plan, Pointer
from flashtune.hardware.cards import CARDS

HANGS, FAILS = 100, 200


@triton.jit
def store(x, NUMBER: tl.constexpr):
    tl.store(x, NUMBER)


class Tiny:
    def plan(self, call, number, device):
        time.sleep(60 * (number == HANGS))
        assert number != FAILS
        return Plan([Launch(store, 1, (Pointer(View.dense("x", "int32", (1,))), Constant(number)))])


def jobs_of(numbers):
    return [Job(Tiny(), None, number, CARDS["a100"].device, 0) for number in numbers]


def with_workers(numbers):
    (workers := Workers([])).take(jobs_of(numbers), [])
    return workers


def in_a_daemon(numbers):
    process = multiprocessing.get_context("fork").Process(target=lambda: with_workers(numbers).wait(60), daemon=True)
    process.start()
    process.join()


def alone(numbers):
    print(*(hashlib.sha256(compile_launch(job.launch(), 80).cubin).hexdigest() for job in jobs_of(numbers)))


def together(numbers):
    with_workers(numbers[::-1])
    alone(numbers)


def until_told(numbers):
    print(with_workers(numbers)._process.pid, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    import tiny_kernel  # under the name that the workers import

    print("main", file=sys.stderr)
    getattr(tiny_kernel, sys.argv[1])([*map(int, sys.argv[2:])])

"""The real benchmarker, with kernels that have been tampered with. Its worker process imports this module."""

from dataclasses import dataclass

import torch

from flashtune.compiler import executable
from flashtune.tune.benchmarker import Benchmarker


@dataclass(frozen=True)
class Saboteur(Benchmarker):
    """`wild` reads memory that is not mapped, and `lazy` leaves out its last tile."""

    wild: object
    lazy: object

    def trial(self, problem, choice, baseline):
        honest = executable.PackedLaunch

        class Tampered(honest):
            def __init__(inner, launch, *rest):
                super().__init__(launch._replace(programs=launch.programs - (choice == self.lazy)), *rest)

            def __call__(inner, addresses, *rest):
                super().__call__(addresses | ({"k": 1 << 45} if choice == self.wild else {}), *rest)

        executable.PackedLaunch = Tampered
        try:
            return super().trial(problem, choice, baseline)
        finally:
            executable.PackedLaunch = honest
            torch.cuda.synchronize()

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
        honest = executable.ParameterBlock

        def tampered(launches, binaries):
            block = honest([one._replace(programs=one.programs - (choice == self.lazy)) for one in launches], binaries)
            if choice == self.wild:
                block.views = [view._replace(offset=1 << 45) if view.buffer == "k" else view for view in block.views]
            return block

        executable.ParameterBlock = tampered
        try:
            return super().trial(problem, choice, baseline)
        finally:
            executable.ParameterBlock = honest
            torch.cuda.synchronize()

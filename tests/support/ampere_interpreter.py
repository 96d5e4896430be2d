"""Lets Triton's interpreter run the Ampere kernels.

It models the copy pipeline: a buffer holds NaN from the start of a copy until the wait for its group.
"""

from collections import deque

import numpy as np
import triton.language as tl
from gluon_interpreter import Language, plain, replace_gluon, tensor

from flashtune.kernels import ampere
from flashtune.kernels.common import numerics


class Copies:
    def __init__(self):
        self.started, self.groups = [], deque()

    def start(self, buffer, pointers, mask):
        assert not any(buffer.overlaps(other) for group in self.groups for other, _ in group)
        assert (pointers.handle.data[:, 0] % 16 == 0).all()
        self.started.append((buffer, tl.load(pointers, mask, 0.0)))
        buffer.poison()

    def commit_group(self):
        self.groups.append(self.started)
        self.started = []

    def wait_group(self, later):
        while len(self.groups) > plain(later):
            for buffer, tile in self.groups.popleft():
                buffer.store(tile)


def _assembly(text, constraints, operands, dtype, *_):
    """What each piece of inline PTX means."""
    if "mad.wide" in text:
        return operands[0].to(tl.int64) * operands[1].to(tl.int64) + operands[2]
    if "red." in text:
        return tl.atomic_add(operands[0].to(tl.pointer_type(tl.float32)), operands[1])
    if "cvt.rn" in text:
        return operands[0].to(dtype)
    if "x2 $0" in text:
        return (operands[0].to(tl.float32) + operands[1].to(tl.float32)).to(dtype)
    assert "add.f32 $0" in text, text
    values = operands[0].to(tl.float32).handle.data
    return tensor(values + np.roll(values, -1, 1), tl.float32)


def install(monkeypatch):
    language, copies = Language(), Copies()
    language.inline_asm_elementwise = _assembly

    def around_program(run, *arguments):
        language.num_warps = lambda: arguments[-1].warps
        run(*arguments)
        assert not copies.started and not copies.groups, "a program ended while its copies ran"

    replaced = {"gl": language, "async_copy": copies, "start_copy": copies.start, "mma_v2": numerics.dot}
    replace_gluon(monkeypatch, ampere, replaced, around_program)

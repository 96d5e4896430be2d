"""A binary is reused only for the very code that was compiled into it."""

import importlib
import sys
from typing import NamedTuple

import pytest
from support import python

from flashtune.compiler.cache_key import cache_key
from flashtune.compiler.signature import variant_of
from flashtune.core.plan import Constant, Launch

# A user's package. `jit` makes real jitted functions even where the tests run Triton's interpreter.
HELPERS = """
import functools
import triton
from triton.runtime.jit import JITFunction as jit
import triton.language as tl

LIMIT = tl.constexpr(101)

def plain(n):
    return [n + 102 for _ in "a"][0]

@triton.constexpr_function
def width(n):
    return plain(n)

@jit
def inner(x, step=103):
    return x * 104 + LIMIT + width(step)

@jit
def by_attribute(x):
    return x + 105

@jit
def unused(x):
    return x + 900
"""
TERMS = """
from typing import NamedTuple
import helpers
from helpers import inner, jit, tl

def make(factor):
    @jit
    def term(x):
        return inner(x, 1) + helpers.by_attribute(x) + factor + 106
    return term

term = make(tl.constexpr(107))

class Variant(NamedTuple):
    slope: object

    @jit
    def apply(self, x):
        return x * self.slope + 108

@tl.core._aggregate
class State:
    total: tl.tensor

    @jit
    def add(self, x):
        return self.total + x + 109
"""


@pytest.fixture
def key_after(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def key(old="", new=""):
        for name, text in {"helpers": HELPERS, "terms": TERMS}.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
        importlib.invalidate_caches()
        terms = importlib.import_module("terms")
        del sys.modules["terms"], sys.modules["helpers"]
        return cache_key({(0,): (1, (terms.term,))}, terms.Variant("fp32"), terms.State)

    return key


@pytest.mark.parametrize("number", range(101, 110))
def test_an_edit_to_anything_that_is_compiled_in_changes_the_key(key_after, number):
    assert key_after() != key_after(str(number), "5000")


@pytest.mark.parametrize("edit", [("900", "9000"), ("import helpers", "\n\nimport helpers")], ids=["unused", "moved"])
def test_other_edits_do_not(key_after, edit):
    assert key_after() == key_after(*edit)


def test_values_that_are_equal_only_to_python_are_different_variants():
    first, second = NamedTuple("Softcap", [("x", float)]), NamedTuple("Alibi", [("x", float)])
    function = importlib.import_module("flashtune.kernels.portable.plain_read").read_kernel
    arguments = [first(1.0), second(1.0), *map(Constant, [1, 1.0, True, (1,), (1.0,), first(1.0)])]
    launches = [Launch(function, 1, (argument,)) for argument in arguments]
    launches += [Launch(function, 1, (), rewrites=(rewrite,)) for rewrite in (first(1.0), second(1.0))]
    assert len(set(map(variant_of, launches))) == len(launches)
    assert variant_of(launches[0]) == variant_of(Launch(function, 2, (first(3.0),)))


EDITED = """
import triton

@triton.jit
def term(x):
    return x + 1111

def rewrite(ptx):
    return ptx.replace("3333", "4444")
"""
COMPILE = """
import hashlib
import triton.language as tl
from edited import rewrite, term, triton
from flashtune.compiler.compile import compile_launch
from flashtune.core.call import View
from flashtune.core.plan import Constant, Launch, Pointer

@triton.jit
def direct(x, TERM):
    tl.store(x, TERM(tl.load(x)) * 3333)

@triton.jit
def in_a_tuple(x, terms):
    tl.store(x, terms[1](tl.load(x)) * 3333)

x = Pointer(View.dense("x", "int32", (1,)))
for launch in (
    Launch(direct, 1, (x, Constant(term))),
    Launch(in_a_tuple, 1, (x, (1, Constant(term)))),
    Launch(direct, 1, (x, Constant(term)), rewrites=(rewrite,)),
):
    print(hashlib.sha256(compile_launch(launch, 80).cubin).hexdigest())
"""


@pytest.mark.compiles
def test_the_next_process_compiles_just_what_was_edited(tmp_path):
    (tmp_path / "main.py").write_text(COMPILE)

    def binaries(text):
        (tmp_path / "edited.py").write_text(text)
        done = python("-B", tmp_path / "main.py", TRITON_CACHE_DIR=tmp_path / "cache", TRITON_DISABLE_LINE_INFO=1)
        assert done.returncode == 0, done.stderr
        return done.stdout.split(), len(list(tmp_path.glob("cache/flashtune/*.zip")))

    first, stored = binaries(EDITED)
    rewritten, then_stored = binaries(EDITED.replace("4444", "5555"))
    assert rewritten[:2] == first[:2] and rewritten[2] != first[2] and (stored, then_stored) == (3, 4)
    assert not set(binaries(EDITED.replace("1111", "2222"))[0]) & set(first)

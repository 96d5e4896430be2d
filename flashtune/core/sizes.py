"""Symbolic sizes: run ordinary planning code once, and get a short function that redoes its arithmetic for new sizes.

A `Size` has a value, and so can take any branch. Each comparison is recorded as a guard. The recorded function gives
None if a guard fails, so what it does give is what the planning code would have given.
"""

import math
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

Replay = Callable[..., Any]


class Untraceable(BaseException):
    """A size was hashed, so a cache might keep it. No `except Exception` in the planning code must swallow this."""


class _Tape:
    def __init__(self) -> None:
        self.lines: dict[str, None] = {}  # in order, and each only once
        self.names: dict[str, str] = {}  # of the variables, by their expressions
        self.constants: dict[str, Any] = {}

    def text(self, value: Any) -> str:
        """An expression for a value. The lines that it needs are written now, so unused arithmetic costs nothing."""
        if type(value) is Size:
            if not value.operands:
                return value.form
            expression = value.form.format(*map(self.text, value.operands))
            name = self.names.setdefault(expression, f"t{len(self.names)}")
            self.lines[f"{name} = {expression}"] = None
            value.form, value.operands = name, ()
            return name
        if type(value) is tuple:
            return f"({''.join(f'{self.text(member)}, ' for member in value)})"
        if type(value) in (int, bool):
            return f"({value})"
        self.constants[name := f"c{id(value)}"] = value
        return name

    def guard(self, form: str, holds: bool, *operands: Any) -> bool:
        self.lines[f"if {'not ' * holds}({form.format(*map(self.text, operands))}): return None"] = None
        return holds


def value_of(size: Any) -> Any:
    """Without a guard, so only for what does not depend on it."""
    return size.value if type(size) is Size else size


def _arithmetic(symbol: str, function: Callable[[Any, Any], Any], neutral: int | None = None) -> tuple[Any, Any]:
    def forward(left: Any, right: Any) -> Any:
        if type(right) is int and right == neutral:
            return left
        tape = (left if type(left) is Size else right).tape
        return Size(tape, function(value_of(left), value_of(right)), f"{{}} {symbol} {{}}", left, right)

    def reflected(right: Any, left: Any) -> Any:
        return forward(left, right) if isinstance(left, (int, float)) else function(left, int(right))

    return forward, reflected


def _comparison(symbol: str, function: Callable[[Any, Any], bool]) -> Any:
    def compare(left: "Size", right: Any) -> bool:
        holds = function(left.value, value_of(right))
        return holds if left is right else left.tape.guard(f"{{}} {symbol} {{}}", holds, left, right)

    return compare


class Size:
    """A number that is computed from the sizes. Whatever needs a real int or float pins it to its value."""

    def __init__(self, tape: _Tape, value: Any, form: str, *operands: Any) -> None:
        self.tape, self.value, self.form, self.operands = tape, value, form, operands

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # for isinstance

    __add__, __radd__ = _arithmetic("+", operator.add, 0)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, 1)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __pow__, __rpow__ = _arithmetic("**", operator.pow)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(">>", operator.rshift)
    __and__, __rand__ = _arithmetic("&", operator.and_)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __neg__(self) -> "Size":
        return Size(self.tape, -self.value, "-{}", self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return operator.index(self._pinned())

    def __int__(self) -> int:
        return int(self._pinned())

    def __float__(self) -> float:
        return float(self._pinned())

    def __hash__(self) -> int:
        raise Untraceable

    def __repr__(self) -> str:
        return repr(self.value)  # with no guard: text is for messages

    def bit_length(self) -> int:
        return int(Size(self.tape, self.value.bit_length(), "{}.bit_length()", self))

    def _pinned(self) -> Any:
        self.tape.guard("{} == {}", True, self, self.value)
        return self.value


def gcd(a: Any, b: Any) -> Any:
    """`math.gcd` would pin both."""
    value, tapes = math.gcd(value_of(a), value_of(b)), [size.tape for size in (a, b) if type(size) is Size]
    return Size(tapes[0], value, "{}({}, {})", math.gcd, a, b) if tapes else value


def is_among(size: Any, values: Container[int]) -> bool:
    return size.tape.guard("{} in {}", size.value in values, size, values) if type(size) is Size else size in values


def record(work: Callable[[list[Any]], Any], sizes: Sequence[int], free: Sequence[bool]) -> Replay:
    """A function of the sizes that gives what `work` does, as long as those that are not `free` stay the same.

    The result may hold sizes in nested plain tuples. Anything else in it is taken as a constant.
    """
    tape, symbols, given = _Tape(), dict[int, Size](), list[Any]()
    for place, (value, is_free) in enumerate(zip(sizes, free, strict=True)):
        own = Size(tape, value, f"s{place}")
        # Equal sizes share a symbol, so Q, K and V of one shape are checked and planned once.
        given.append(symbols.setdefault(value, own) if is_free and value > 1 else value)
        if given[-1] is not own:
            tape.guard("{} == {}", True, own, given[-1])
    result = tape.text(work(given))
    header = f"def replay({', '.join(f's{place}' for place in range(len(sizes)))}):"
    exec("\n    ".join([header, *tape.lines, f"return {result}"]), tape.constants)
    return tape.constants.pop("replay")

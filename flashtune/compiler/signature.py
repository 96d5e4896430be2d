"""What the compiler is told of a launch's arguments, and so which launches share a binary."""

from collections.abc import Callable, Iterator
from typing import Any

from ..core.plan import Constant, Launch, Pointer, Stride, TensorMap

_TRITON_DTYPES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "float8_e4m3fn": "fp8e4nv",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "bool": "u8",
    "uint8": "u8",
}


def leaves(arguments: tuple[Any, ...], path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Every argument that is not a tuple, with its indices, in the order of the kernel's parameters."""
    for index, argument in enumerate(arguments):
        if isinstance(argument, tuple):
            yield from leaves(argument, (*path, index))
        else:
            yield (*path, index), argument


def map_leaves(function: Callable[[Any], Any], argument: Any) -> Any:
    """Named tuples keep their class."""
    if isinstance(argument, tuple):
        return tuple.__new__(type(argument), [map_leaves(function, member) for member in argument])
    return function(argument)


def _specialization(leaf: Any) -> tuple[str, Any]:
    """Triton's name for an argument's type, and a constant's value or else a number that divides the argument."""
    if leaf is None or isinstance(leaf, Constant):
        return "constexpr", leaf and leaf.value
    if isinstance(leaf, (int, float)):
        return "i32" if isinstance(leaf, int) else "fp32", 1
    if isinstance(leaf, Stride):
        return "i64", leaf.multiple
    if isinstance(leaf, Pointer):
        return "*" + _TRITON_DTYPES[leaf.view.dtype], 16 if leaf.aligned else leaf.view.item_bytes
    if isinstance(leaf, TensorMap):
        return f"tensordesc<{_TRITON_DTYPES[leaf.view.dtype]}[{','.join(map(str, leaf.block))}],{leaf.layout!r}>", 1
    raise TypeError(f"a kernel cannot be passed {leaf!r}; wrap a compile-time value in Constant")


def signature_of(launch: Launch) -> tuple[dict[Any, Any], ...]:
    """The types, constants and attributes that Triton's `ASTSource` takes."""
    types = map_leaves(lambda leaf: _specialization(leaf)[0], launch.arguments)
    constants, attributes = {}, {}
    for path, leaf in leaves(launch.arguments):
        type_, known = _specialization(leaf)
        if type_ == "constexpr":
            constants[path] = known
        elif known > 1:
            attributes[path] = [["tt.divisibility", known]]
    return dict(zip(launch.function.arg_names, types, strict=True)), constants, attributes


def _typed(value: Any) -> tuple[Any, ...]:
    """To Python, 1 equals 1.0, and named tuples of two classes are equal. They compile to different code."""
    return (type(value), *map(_typed, value)) if isinstance(value, tuple) else (type(value), value)


def _argument_key(argument: Any) -> tuple[Any, ...]:
    if isinstance(argument, tuple):
        return type(argument), *map(_argument_key, argument)
    type_, known = _specialization(argument)
    return _typed(known) if type_ == "constexpr" else (type_, known)


def variant_of(launch: Launch) -> tuple[Any, ...]:
    """Launches of the same variant share one binary. Hashing the jitted function itself would parse its source."""
    arguments, rewrites = _argument_key(launch.arguments), _typed(launch.rewrites)
    options = launch._replace(function=None, programs=0, arguments=(), rewrites=(), pdl=False)
    return type(launch.function), launch.function.fn, arguments, rewrites, options

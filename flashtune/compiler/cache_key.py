"""The key of a kernel in the compile cache on disk: a hash of all that is compiled into it.

Triton's own key will not do. It misses a jitted function inside a tuple, and it changes with line numbers and with
the kernels that the process met before, so that the next process misses the cache.
"""

import functools
import hashlib
import inspect
import sys
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from triton.language import constexpr
from triton.runtime.jit import JITCallable

# Their names stand for their code. Triton adds its own version to the key.
_LIBRARIES = sys.stdlib_module_names | {"triton", "torch", "numpy"}


def cache_key(*parts: Any) -> str:
    """Covers the functions as they are in memory, from any module, with the globals and closures that they read."""
    return hashlib.sha256(repr(_describe(parts, {})).encode()).hexdigest()


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _describe(value: Any, seen: dict[Any, int]) -> Any:
    """Plain data that is the same in every process. `seen` numbers the functions and classes that were described."""
    parts: Any
    if isinstance(value, JITCallable):
        parts = value.src, getattr(value, "noinline", False), value.fn
    elif isinstance(value, (FunctionType, type)):
        if _is_library(value.__module__):
            return value.__module__, value.__qualname__
        if value in seen:
            return seen[value]
        seen[value] = len(seen)
        parts = _class_parts(value) if isinstance(value, type) else _function_parts(value)
    elif isinstance(value, CodeType):
        parts = value.co_code, value.co_consts, value.co_names
    elif isinstance(value, (tuple, list)):
        parts = value
    elif isinstance(value, (dict, set, frozenset)):
        parts = value.items() if isinstance(value, dict) else sorted(value, key=repr)
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, MethodType):
        parts = value.__func__, value.__self__
    elif isinstance(value, (constexpr, property)):
        parts = [value.value if isinstance(value, constexpr) else value.fget]
    elif isinstance(value, ModuleType):  # not its path, so that a cache can move with its environment
        return value.__name__
    elif hasattr(value, "__wrapped__"):  # a static method, or a function behind a cache
        parts = [value.__wrapped__]
    elif _is_library(type(value).__module__):
        return (value.__module__, value.__qualname__) if isinstance(value, BuiltinFunctionType) else repr(value)
    else:
        parts = [getattr(value, "__dict__", None) or repr(value)]
    return [_describe(part, seen) for part in (type(value), *parts)]


def _names(code: CodeType) -> list[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for inner in nested for name in _names(inner))]


def _function_parts(function: FunctionType) -> list[Any]:
    """Of a module that the function uses, only the attributes that it names count."""
    names = _names(function.__code__)
    read = [function.__globals__[name] for name in names if name in function.__globals__]
    read += inspect.getclosurevars(function).nonlocals.values() if function.__closure__ else ()
    for module in read:  # the list grows, by the attributes of modules and of their submodules
        if isinstance(module, ModuleType) and not _is_library(module.__name__):
            attributes = [vars(module)[name] for name in names if name in vars(module)]
            read += [value for value in attributes if not any(value is earlier for earlier in read)]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, read]


def _class_parts(cls: type) -> list[Any]:
    """Triton compiles the methods of named tuples and aggregates. Of the dunders, only methods and fields count."""
    members = {
        name: member
        for name, member in vars(cls).items()
        if not name.startswith(("__", "_abc")) or isinstance(member, (FunctionType, JITCallable))
    }
    return [cls.__qualname__, cls.__bases__, inspect.get_annotations(cls), members]

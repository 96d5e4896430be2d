"""Builds random functions out of PyTorch's operations. Their floats stay finite and moderate."""

import operator
from operator import methodcaller

import torch
from flex_mods import BYTES, COARSE, DOCUMENT, FACTOR, KEY_BIAS, PREFIX, PRESENT, SLOPES, TABLE, TIMES
from torch.nn import functional

# By the kind of the result: each operation's kinds of operands, and its function. The first operand is no number.
OPERATIONS = {
    "int": [
        *(("int int", one) for one in (operator.add, operator.sub, torch.minimum, torch.maximum, operator.xor)),
        *(("int", one) for one in (torch.abs, operator.neg, operator.invert, torch.sign, lambda x: 7 - x)),
        *(("int divisor", one) for one in (operator.floordiv, operator.mod, torch.fmod, operator.mul, operator.and_)),
        ("int divisor", lambda x, n: torch.div(x, n, rounding_mode="trunc")),
        ("int int", lambda x, y: x // (y.abs() + 1)),
        ("int int", lambda x, y: x % (-1 - y.abs())),
        ("int", lambda x: (x << 29) * 5 // 2**27 >> 3),
        ("int", lambda x: x.to(torch.int8).long() * x.clamp(-3, 2)),
        ("int", lambda x: (x % 5) ** 2),
        ("int", lambda x: (x / 4).round().long() + (x / 3).floor().int() - (x / 8).ceil().long()),
        ("bool", lambda x: x.long()),
        ("bool int int", torch.where),
    ],
    "bool": [
        *(("int int", one) for one in (operator.lt, operator.le, operator.ne, operator.ge)),
        *(("bool bool", one) for one in (operator.and_, operator.or_, operator.xor, torch.logical_or, operator.eq)),
        ("bool", operator.invert),
        ("int divisor", lambda x, n: x % n == 0),
        ("int int", lambda x, y: torch.logical_and(x, y > 3)),
    ],
    "float": [
        *(("float float", one) for one in (operator.add, operator.sub, torch.maximum)),
        *(("float", one) for one in (torch.tanh, torch.sin, torch.cos, torch.erf, torch.sigmoid, operator.neg)),
        *(("float", one) for one in (functional.silu, functional.softplus, functional.gelu, functional.logsigmoid)),
        ("float float", lambda x, y: x * torch.tanh(y)),
        ("float float", lambda x, y: x / (1 + y * y)),
        ("float float", lambda x, y: (x.square() + 1) ** torch.sigmoid(y) / 4),
        ("float number", operator.mul),
        ("float number", lambda x, n: n - x),
        ("float", lambda x: torch.log(x * x + 0.5) + torch.rsqrt(2 + x.cos())),
        ("float", lambda x: torch.exp(x.sin()) - torch.expm1(x.tanh()) + 2 ** x.cos() + x.square().log1p()),
        ("float int", lambda x, n: x + (n % 11) / 5),
        ("float int", lambda x, n: x + (n * 0.25) % 1.5 - (n * 0.5).clamp(-9, 9) // 2 / 4),
        ("float bool", operator.mul),
        ("bool float float", torch.where),
    ],
}
# Each takes the tensors, and then the score, batch, head, query and key.
LEAVES = {
    "int": [lambda t, s, b, h, q, k: q, lambda t, s, b, h, q, k: k, lambda t, s, b, h, q, k: q - k + h * 3 - b],
    "bool": [lambda t, s, b, h, q, k: q >= k, lambda t, s, b, h, q, k: t[DOCUMENT][b, q] == t[DOCUMENT][b, k]],
    "float": [lambda t, s, b, h, q, k: s, lambda t, s, b, h, q, k: s / t[FACTOR] + t[SLOPES][h]],
}
LEAVES["int"].append(lambda t, s, b, h, q, k: k - t[PREFIX][b])
LEAVES["bool"].append(lambda t, s, b, h, q, k: t[PRESENT][b, k])
LEAVES["float"].append(lambda t, s, b, h, q, k: t[KEY_BIAS][b, k])


def without_gradient(x, y):
    with torch.no_grad():
        frozen, same = torch.tanh(x * y), y.to(y.dtype)
    return x * frozen + same


def through_an_alias(x, y):
    first = x + y * 0
    alias, copy = first.to(first.dtype), first.clone()
    first += y
    alias *= 0.5
    return first - copy


def joined(first, second):
    return {kind: first.get(kind, []) + second.get(kind, []) for kind in first | second}


TO_INTEGERS = [
    *(methodcaller("to", one) for one in (int, torch.int32)),
    *(methodcaller("type", one) for one in (torch.int32, torch.int64)),
    lambda x: x.type_as(other=x.new_zeros((), dtype=torch.int32)),
    lambda x: x.to(device=x.device, dtype=torch.uint8, non_blocking=True).int(),
]
TO_FLOATS = [methodcaller("to", float), methodcaller("double"), methodcaller("type", dtype=torch.float32)]
# With casts, other dtypes and gradient control. A "half" is exact, since an error of one bit could change its rounding.
TYPED_OPERATIONS = joined(
    OPERATIONS,
    {
        "int": [
            *((kind, one) for kind in ("int", "bool") for one in TO_INTEGERS),
            ("half", lambda x: (x.clamp(-9, 9) * 3).to(int)),
            ("int int", lambda x, y: (x.to(torch.int8) * 37 + y.to(torch.uint8)).long()),
            ("int", lambda x: ((x % 9) * -40.5).to(torch.uint8).long()),
        ]
        * 2,
        "bool": [
            *((kind, methodcaller("to", bool)) for kind in ("int", "half")),
            *(("half tenths", one) for one in (operator.le, operator.gt, operator.eq)),
            ("half half", operator.lt),
            ("int", lambda x: x.to(torch.uint8) < 300),
        ],
        "half": [
            *(("half half", one) for one in (operator.add, operator.sub, torch.minimum)),
            *(("half tenths", one) for one in (operator.mul, torch.clamp_max)),
            ("half int", lambda x, n: x * (n % 1000) / 512),
            ("bool half tenths", torch.where),
            ("half", methodcaller("half")),
            ("half", methodcaller("bfloat16")),
        ],
        "float": [
            *(("float", one) for one in TO_FLOATS),
            *(("float half", one) for one in (operator.add, operator.mul)),
            *(("float float", one) for one in (without_gradient, through_an_alias, lambda x, y: x + y.detach().sin())),
            ("float int", lambda x, n: x + (n % 7).type_as(x) if torch.is_tensor(n) else x),
        ]
        * 2,
    },
)
TYPED_LEAVES = joined(
    LEAVES,
    {
        "int": [lambda t, s, b, h, q, k: (t[BYTES][q] - t[BYTES][k]).long()],
        "bool": [lambda t, s, b, h, q, k: t[TIMES][q] - t[TIMES][k] < 20.1],
        "half": [lambda t, s, b, h, q, k: t[COARSE][k], lambda t, s, b, h, q, k: t[COARSE][q].half()],
        "float": [lambda t, s, b, h, q, k: (t[TIMES][k] - 1_700_000_000.3) / 100],
    },
)


def random_function(rng, kind, depth, operations=OPERATIONS, leaves=LEAVES):
    if kind == "tenths":
        tenths = rng.randrange(1, 9) / 10
        return lambda *_: tenths
    if kind in ("divisor", "number"):
        value = rng.choice([2, 3, -3, 8, 7, -4]) if kind == "divisor" else rng.uniform(-1.5, 1.5)
        return lambda *_: value
    if depth == 0:
        return rng.choice(leaves[kind])
    if kind == "float" and rng.random() < 0.2:
        index, rest = (random_function(rng, one, depth - 1, operations, leaves) for one in ("int", "float"))
        return lambda t, s, b, h, q, k: rest(t, s, b, h, q, k) + t[TABLE][h, index(t, s, b, h, q, k) % 66 - 33]
    kinds, operation = rng.choice(operations[kind])
    operands = [random_function(rng, one, rng.randrange(depth), operations, leaves) for one in kinds.split()]
    return lambda *arguments: operation(*(operand(*arguments) for operand in operands))


def random_mods(rng):
    term, visible = random_function(rng, "float", 4), random_function(rng, "bool", 4)
    return lambda t, s, *at: s + term(t, s, *at), lambda t, *at: visible(t, None, *at)

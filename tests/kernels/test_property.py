"""Seeded random problems, layouts and configs against float64.

A variant is what gets compiled: dtype, dims, features, layout and config. Each is run on several random shapes.
FLASHTUNE_TEST_VARIANTS sets their number.
"""

import os
import random
from dataclasses import replace

import pytest
import torch
from support import assert_accurate, problem, replace_tensor
from test_shapes import LAYOUTS

from flashtune.compiler.executable import UnusableError, compile_plan
from flashtune.core.kernel import Choice
from flashtune.explanation import request_of
from flashtune.kernels.registry import kernels_for
from flashtune.measure.inputs import make_inputs
from flashtune.runtime import passes
from flashtune.runtime.describe import calls_of
from flashtune.runtime.dispatch import device_of

ON_GPU = torch.cuda.is_available()
VARIANTS = int(os.environ.get("FLASHTUNE_TEST_VARIANTS", 64 if ON_GPU else 24))
SHAPES = 6 if ON_GPU else 1


def draw_variant(draw):
    while True:
        dim = draw.choice([16, 40, 64, 64, 80, 96, 128, 128, 192, 256])
        drawn = problem(
            draw.choice(["forward", "backward", "backward", "decode"]),
            dtype=draw.choice(["bfloat16", "float16"] * 5 + ["float32"]),
            dim=dim,
            v_dim=draw.choice([dim] * 6 + [48, 128]),
            causal=draw.random() < 0.5,
            window=draw.choice([(-1, -1)] * 4 + [(1, -1), (1, 1), (-1, 1)]),
            dropout=draw.choice([0.0, 0.0, 0.0, 0.2]),
            softcap=draw.choice([0.0, 0.0, 0.0, 5.0]),
            mask=draw.choice(["none"] * 4 + ["keys", "dense"]),
            page_size=draw.choice([0] * 4 + [16, 24]),
            **{name: draw.random() < 0.25 for name in ("alibi", "sinks", "varlen")},
        )
        if drawn.refusal() is None:
            return drawn


def draw_shape(draw, variant):
    longest = 900 if ON_GPU else 100
    keys, kv_heads = draw.choice([draw.randint(5 if variant.dropout else 1, longest), 64, 65]), draw.randint(1, 2)
    queries = draw.randint(1, 4) if variant.pass_ == "decode" else draw.choice([keys, draw.randint(1, longest)])
    return replace(
        variant,
        batch=draw.randint(1, 3),
        heads=kv_heads * draw.choice([2, 3]),
        kv_heads=kv_heads,
        queries=queries,
        keys=keys,
        window=tuple(reach if reach < 0 else draw.randint(1, 300) for reach in variant.window),
    )


def draw_configs(draw, inputs, device):
    """For each pass, any config that the tuner could pick; the preferred kernel's twice as often."""
    function, tensors, options = inputs.public_call()
    chosen = {}
    calls = calls_of(*request_of(function, *tensors, **options), inputs.problem.pass_.replace("backward", "forward"))
    for call in calls[: 2 if inputs.leaves else 1]:
        able = [kernel for kernel in kernels_for(device, call.problem.pass_) if not kernel.refusal(call, device)]
        while call.problem.pass_ not in chosen:
            kernel = draw.choice([able[0], *able])
            config = draw.choice(kernel.configs(call.problem, device))
            try:
                if ON_GPU:
                    compile_plan(kernel.plan(call, config, device), device)
                chosen[call.problem.pass_] = Choice.of(kernel, config)
            except UnusableError:
                continue
    return chosen


def is_offered(chosen, shape, device):
    """Some configs are for short sequences alone."""
    shapes = [replace(shape, pass_=pass_) for pass_ in chosen]
    offered = {Choice.of(k, c) for s in shapes for k in kernels_for(device, s.pass_) for c in k.configs(s, device)}
    return offered >= set(chosen.values())


@pytest.mark.parametrize("seed", range(VARIANTS))
def test_random_problems(seed):
    check_variant(seed)


@pytest.mark.parametrize("seed", range(VARIANTS // 3))
def test_random_problems_on_older_cards(older_card, seed):
    check_variant(1000 + seed)


def check_variant(seed):
    draw, where = random.Random(seed), torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
    variant, forced = draw_variant(draw), None
    layout = LAYOUTS[draw.choice(["contiguous", "transposed", "fused"] * 3 + ["offset by one", "last stride 2"])]
    for _ in range(SHAPES):
        shape = draw_shape(draw, variant)
        lengths = [shape.keys] + [draw.randint(0, shape.keys) for _ in range(shape.batch - 1)]
        if shape.dropout:  # a lone key under dropout is a known limit: see docs/features.md
            lengths = [length if length > 4 else 0 for length in lengths]
        uneven = (
            shape.varlen or shape.page_size or shape.mask == "keys" or (shape.pass_, shape.mask) == ("decode", "none")
        )
        inputs = make_inputs(shape, where, lengths if uneven else None, seed, spread=draw.choice([1.0, 1.0, 4.0]))
        for name in "qkv":
            tensor = inputs.tensors[name].detach()
            replace_tensor(inputs, name, layout(tensor) if tensor.ndim == 4 else layout(tensor[None])[0])
        if not forced or not is_offered(forced, shape, device_of(where)):
            forced = draw_configs(draw, inputs, device_of(where))
        print(shape, *map(str, forced.values()), sep="; ")
        with passes.using(passes.Policy(forced=forced, poison=True)):
            assert_accurate(inputs)

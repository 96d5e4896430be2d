"""A program for `trace` whose calls are unusual or wrong. It prints what each one gave."""

import os
import sys
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.flop_counter import FlopCounterMode

import flashtune

torch.manual_seed(0)
draw = torch.randn


def attend(x, **options):
    return sdpa(x, x, x, **options)


def nested(layout):
    x = torch.nested.nested_tensor([draw(n, 2, 8) for n in (3, 4)], layout=layout).transpose(1, 2)
    return attend(x).unbind()[1]


def scripted():
    x = draw(1, 2, 4, 8)
    return torch.jit.trace(lambda x: attend(x), x)(draw(2, 2, 9, 8))


def written(x):
    return (x @ x.mT * 0.5).softmax(-1) @ x


def counted():
    with FlopCounterMode(display=False) as counter:
        written(written(draw(2, 3, 14, 8)))
    return torch.tensor(counter.get_total_flops())


def beside_a_subclass(x):
    scores, other = x @ x.mT, torch.nested.nested_tensor([torch.ones(2, 3)], layout=torch.jagged)
    return (scores + (other * 2).sin().values().sum()).softmax(-1) @ x


def inferred():
    with torch.inference_mode():
        return attend(draw(2, 4, 8))


CALLS = {
    "no queries": lambda: sdpa(draw(1, 2, 0, 8), *[draw(1, 2, 4, 8)] * 2),
    "no keys": lambda: sdpa(draw(1, 2, 4, 8), *[draw(1, 2, 0, 8)] * 2),
    "no batch": lambda: attend(draw(0, 2, 4, 8)),
    "no value dim": lambda: sdpa(*[draw(1, 2, 4, 8)] * 2, draw(1, 2, 4, 0)),
    "two axes": lambda: attend(draw(4, 8)),
    "six axes": lambda: attend(draw(2, 1, 2, 2, 4, 8)),
    "scalar mask": lambda: attend(draw(2, 4, 8), attn_mask=torch.tensor(0.0)),
    "nested": lambda: nested(torch.strided),
    "jagged": lambda: nested(torch.jagged),
    "meta": lambda: torch.tensor(attend(draw(2**20, 2, 13, 8, device="meta")).shape),
    "vmap": lambda: torch.vmap(attend)(draw(3, 1, 2, 4, 8)),
    "grad": lambda: torch.func.grad(lambda x: attend(x).sum())(draw(1, 2, 4, 8)),
    "vmap of grad": lambda: torch.vmap(torch.func.grad(lambda x: attend(x).sum()))(draw(3, 2, 4, 8)),
    "jvp": lambda: torch.func.jvp(attend, (draw(2, 4, 8),), (draw(2, 4, 8),))[1],
    "jit": scripted,
    "inference": inferred,
    "integers": lambda: attend(torch.ones(1, 2, 13, 8, dtype=torch.int64)),
    "complex": lambda: attend(draw(1, 2, 13, 8, dtype=torch.complex64)),
    "one axis": lambda: attend(draw(13)),
    "uneven heads": lambda: sdpa(draw(1, 3, 13, 8), *[draw(1, 2, 13, 8)] * 2, enable_gqa=True),
    "uneven dims": lambda: sdpa(draw(1, 2, 13, 8), *[draw(1, 2, 13, 4)] * 2),
    "wrong mask": lambda: attend(draw(1, 2, 13, 8), attn_mask=draw(3, 3)),
    "wrong dropout": lambda: attend(draw(1, 2, 13, 8), dropout_p=2.0),
    "flashtune, uneven heads": lambda: flashtune.flash_attn_func(draw(1, 13, 3, 8), *[draw(1, 13, 2, 8)] * 2),
    "flashtune, empty": lambda: flashtune.flash_attn_func(*[draw(0, 13, 2, 8)] * 3),
}
ONCE = {
    "float64": lambda: attend(draw(1, 2, 5, 8, dtype=torch.float64)),
    "flashtune, float64": lambda: flashtune.flash_attn_func(*[draw(1, 6, 2, 8, dtype=torch.float64)] * 3),
    "written out, jit": lambda: torch.jit.trace(written, written(draw(2, 2, 14, 8)))(draw(2, 2, 14, 8)),
    "written out, vmap": lambda: torch.vmap(torch.func.grad(lambda x: written(x).sum()))(draw(2, 2, 14, 8)),
    "written out, meta": lambda: torch.tensor(written(draw(2, 2, 13, 8, device="meta")).shape),
    "written out, counted": counted,
    "written out, beside a subclass": lambda: beside_a_subclass(written(draw(2, 4, 14, 8))),
    "sparse matmul": lambda: torch.eye(3).to_sparse() @ draw(3, 3),
    "huge dim": lambda: attend(draw(1, 1, 3, 1024)),
    "broadcast": lambda: sdpa(draw(1, 1, 7, 8), *[draw(3, 2, 7, 8)] * 2),
    "compiled": lambda: torch.compile(partial(attend), dynamic=True, backend="aot_eager")(draw(2, 2, 4, 8)),
}


def report(calls):
    for name, call in calls.items():
        try:
            result = call()
            print(">", name, tuple(result.shape), f"{result.sum().item():.4f}", flush=True)
        except Exception as error:
            print(">", name, type(error).__name__, str(error).partition("\n")[0], flush=True)


report(CALLS | ONCE)
with sdpa_kernel(SDPBackend.MATH):
    report(CALLS)

# As a daemon does.
os.environ.clear()
os.closerange(3, 256)
own = [os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT) for _ in range(32)]
for _ in range(2):
    attend(draw(1, 1, 11, 8))

"""Functions as users write them. Each takes a dict of the tensors that it reads, and then FlexAttention's arguments."""

from dataclasses import replace
from functools import partial

import torch
from support import INF, inputs_for
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask

from flashtune.measure.functions import Functions
from flashtune.runtime.request import BLOCK_LISTS

SLOPES, TABLE, BIAS, FACTOR, KEY_BIAS, QUERY_GAIN, TIMES, COARSE = (f"score_mod_{n}" for n in range(8))
DOCUMENT, PREFIX, CELLS, PRESENT, BYTES = (f"mask_mod_{n}" for n in range(5))


def t5_bucket(distance):
    far = 8 + (torch.log(distance.abs().clamp(min=1).float() / 7.7) / 2.77 * 8).long()
    return torch.where(distance.abs() < 8, distance.abs(), far.clamp(max=15)) + (distance > 0).long() * 16


SCORE_MODS = {
    "relative": lambda t, s, b, h, q, k: s + (k - q) / 16,
    "alibi": lambda t, s, b, h, q, k: s - t[SLOPES][h] * (q - k).abs() / 8,
    "alibi-formula": lambda t, s, b, h, q, k: s + (k - q) * torch.exp2(-(h + 1) * 8.0 / 2),
    "softcap": lambda t, s, b, h, q, k: 3 * torch.tanh(s / 3),
    "learned-softcap": lambda t, s, b, h, q, k: t[FACTOR] * torch.tanh(s / t[FACTOR]),
    "table": lambda t, s, b, h, q, k: s + t[TABLE][h, (q - k).clamp(-16, 16) + 16],
    "t5": lambda t, s, b, h, q, k: s + t[TABLE][h, t5_bucket(k - q)],
    "negative-index": lambda t, s, b, h, q, k: s + t[TABLE][-1 - h, (k - q) % 33 - 33],
    "pair-bias": lambda t, s, b, h, q, k: s + t[BIAS][b, h, q, k],
    "two-reads": lambda t, s, b, h, q, k: s * t[QUERY_GAIN][q] + t[KEY_BIAS][b, k] - t[KEY_BIAS][0, k // 2],
    "causal": lambda t, s, b, h, q, k: torch.where(q >= k + 3, s, -INF),
    "checkerboard": lambda t, s, b, h, q, k: torch.where((q - k) % 2 == 0, s * 0.5, s * 2),
    "floor-division": lambda t, s, b, h, q, k: s + (q - k) // 7 * 0.25 + torch.fmod(k - q, 5) * 0.5,
    "activations": lambda t, s, b, h, q, k: functional.silu(s) + functional.gelu(s) / 2 - functional.softplus(-s),
    "clamp": lambda t, s, b, h, q, k: s.clamp(-1.5, 2.5) + torch.maximum(s, t[SLOPES][h]),
    "waves": lambda t, s, b, h, q, k: s * torch.cos((q - k) * 0.1) + torch.sin(s),
    "kerple": lambda t, s, b, h, q, k: s - t[SLOPES][h] * torch.log1p(t[FACTOR] * (q - k).abs()),
    "powers": lambda t, s, b, h, q, k: torch.sqrt(s**2 + 1) * (1 + (q - k).abs()) ** -0.2,
    "no-score": lambda t, s, b, h, q, k: -(q - k).abs().float() / 4,
    "late-peak": lambda t, s, b, h, q, k: s + (k == 5) * 150.0,
}
MASK_MODS = {
    "causal": lambda t, b, h, q, k: q >= k,
    "prefix": lambda t, b, h, q, k: (k < t[PREFIX][b]) | (q >= k),
    "sinks-and-window": lambda t, b, h, q, k: (q >= k) & ((k < 4) | (q - k < 40)),
    "neighbourhood": lambda t, b, h, q, k: ((q // 12 - k // 12).abs() <= 2) & ((q % 12 - k % 12).abs() <= 2),
    "documents": lambda t, b, h, q, k: t[DOCUMENT][b, q] == t[DOCUMENT][b, k],
    "looked-up": lambda t, b, h, q, k: t[CELLS][h, q // 64, k // 64],
    "window-by-head": lambda t, b, h, q, k: (q - k).abs() <= 10 + 150 * h,
    "dilated": lambda t, b, h, q, k: ((q - k) % 3 == 0) & (q - k > -20),
    "padding": lambda t, b, h, q, k: t[PRESENT][b, k],
    "empty-rows": lambda t, b, h, q, k: (q > 130) & (k > 128) | (q == 7),
    "nothing": lambda t, b, h, q, k: q < 0,
}


def captured(problem, device):
    batch, heads, queries, keys = problem.batch, problem.heads, problem.queries, problem.keys
    generator, longest = torch.Generator().manual_seed(0), max(queries, keys)

    def uniform(*shape):
        return torch.rand(shape, generator=generator)

    found = {
        SLOPES: uniform(heads) + 0.2,
        TABLE: uniform(heads, 33) * 4 - 2,
        BIAS: (uniform(batch, heads, queries, keys) * 4).to(getattr(torch, problem.dtype)),
        FACTOR: uniform() + 2,
        KEY_BIAS: uniform(keys, batch).T * 3,
        QUERY_GAIN: uniform(queries) + 0.5,
        DOCUMENT: (uniform(batch, longest) < 3 / longest).cumsum(1),
        PREFIX: (uniform(batch) * keys).int(),
        CELLS: uniform(heads, longest // 64 + 1, longest // 64 + 1) < 0.4,
        PRESENT: torch.arange(keys) < uniform(batch, 1) * keys,
        TIMES: 1.7e9 + 7 * torch.arange(longest, dtype=torch.float64),
        COARSE: (torch.arange(longest) % 10 / 10).bfloat16(),
        BYTES: (uniform(longest) * 256).byte(),
    }
    return {name: tensor.to(device) for name, tensor in found.items()}


class _Noting(dict):
    """Takes a tensor over from `source` when it is first read."""

    def __init__(self, source):
        self.source = source

    def __missing__(self, name):
        return self.setdefault(name, self.source[name])


def flex_inputs(device, score=None, mask=None, block_size=128, learned=True, **shape):
    """With a `block_size` of None, the mask has no BlockMask. Else PyTorch makes one."""
    inputs = inputs_for(device, **shape)
    wanted, read = inputs.problem, _Noting(captured(inputs.problem, device))
    zero = torch.zeros(1, dtype=torch.int64, device=device)
    if score:
        score(read, zero.float(), zero, zero, zero, zero)
    if mask:
        mask(read, zero, zero, zero, zero)
    for name, tensor in read.items():
        inputs.tensors[name] = tensor.requires_grad_(learned and bool(inputs.leaves) and tensor.is_floating_point())
    inputs.functions = Functions(*(mod and partial(partial, mod) for mod in (score, mask)))
    if mask and block_size:
        sizes = wanted.batch, wanted.heads, wanted.queries, wanted.keys
        made = create_block_mask(lambda b, h, q, k: mask(dict(read), b, h, q, k), *sizes, device, block_size)
        lists = {name: getattr(made, name) for name in BLOCK_LISTS}
        for axis in (0, 1):  # as from B=None or H=None
            if all((one == one.narrow(axis, 0, 1)).all() for one in lists.values()):
                lists = {name: one.narrow(axis, 0, 1) for name, one in lists.items()}
        inputs.tensors |= lists
        inputs.problem = replace(wanted, block_size=made.BLOCK_SIZE)
    return inputs

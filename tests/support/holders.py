"""Under `flashtune run`, code that holds, compares, scripts or compiles PyTorch's function finds nothing changed."""

import pickle
import warnings

import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

import flashtune
from flashtune.core.counts import OURS, counts

warnings.simplefilter("ignore")
like = {"device": "cuda", "dtype": torch.float16} if torch.cuda.is_available() else {}
x = torch.randn(2, 2, 192 if like else 8, 64 if like else 16, **like)
wanted = ((x.double() @ x.double().mT / x.shape[-1] ** 0.5).softmax(-1) @ x.double()).to(x.dtype)


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


def check(call, taken, rows=slice(None)):
    before = counts[OURS]
    assert_close(call().to(x.dtype), wanted[:, :, rows], atol=3e-2, rtol=3e-2)
    assert taken is None or counts[OURS] - before == taken


class Singular(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert function is sdpa and len(args) == 3 and kwargs == {"scale": None}
        return wanted


class Model(torch.nn.Module):
    def forward(self, x):
        return attend(x)


assert not isinstance(sdpa, type(len)) and pickle.loads(pickle.dumps(sdpa)) is sdpa
check(lambda: sdpa(query=x, key=x, value=x), 1)
check(lambda: sdpa(x.as_subclass(Singular), x, x, scale=None), 0)
check(lambda: sdpa(x[:, :, -1:], x, x, causal_lower_right(1, x.shape[2])), None, slice(-1, None))
with torch.device(x.device):
    check(lambda: attend(x), 1)
with torch.autocast(x.device.type, torch.float16):
    assert attend(x.float()).dtype == torch.float16 and attend(x.double()).dtype == torch.float64
check(lambda: torch.jit.script(attend)(x), None)
check(lambda: torch.fx.symbolic_trace(attend)(x), 1)
check(lambda: torch.vmap(attend)(x), 0)
check(lambda: torch.compile(attend, fullgraph=True, backend="aot_eager")(x), 1)
assert "flashtune" not in torch.export.export(Model(), (x,)).graph_module.code
jagged = torch.nested.nested_tensor_from_jagged(
    x.transpose(1, 2).flatten(0, 1), torch.arange(3).to(x.device) * x.shape[2]
)
check(lambda: attend(jagged.transpose(1, 2)).transpose(1, 2).values().view_as(x.transpose(1, 2)).transpose(1, 2), 1)
flashtune.disable()
assert F.scaled_dot_product_attention is sdpa
check(lambda: attend(x), 0)
print("passed")

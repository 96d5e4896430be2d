"""Runs one pass on real tensors. All that depends only on layouts and options is prepared once and kept."""

import os
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from ..core.call import Call, View
from ..core.errors import FlashtuneError, warn_once
from ..core.kernel import Choice
from ..cpu import append as cpu_append
from ..cpu import attention as cpu_attention
from .describe import call_of, decode_call, is_latent_view, layouts_of, problem_of, result_layouts
from .request import Options, Tensors

PLAIN_PYTORCH = "pytorch"  # the kernel's name on the CPU path
PYTORCH_SDPA = torch._C._nn.scaled_dot_product_attention
_PLAIN_CLASSES = (Tensor, torch.nn.Parameter)
_FEWEST_KEPT, _MOST_KEPT = 256, 2048
_EXPORTING = torch.DispatchKey.PreDispatch
# It allocates on the current GPU, past PyTorch's dispatcher, in a fraction of the time.
_empty_on_current_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


class Prepared(NamedTuple):
    call: Call
    kernel: str | None  # None if there is nothing to compute
    launch: Callable[[Tensors], None]  # takes every buffer by name
    allocations: list[tuple[str, tuple[int, ...], tuple[int, ...], torch.dtype]]  # the results, and scratch
    device: torch.device
    gpu: int | None  # the device's index, if `_empty_on_current_gpu` can serve it
    choice: str  # the kernel with its config
    passed_over: dict[str, str]


class PreparedCalls(OrderedDict[Any, Any]):
    """Calls that are ready to launch. It grows only when a call that was evicted comes back.

    A growing heap makes Python's garbage collector walk all of it, which takes tenths of a second. So under
    ever-changing lengths one call goes out for each that comes in.
    """

    def __init__(self) -> None:
        super().__init__()
        self._evicted: deque[int] = deque(maxlen=_MOST_KEPT)

    def keep(self, key: Any, prepared: Any) -> None:
        if len(self) >= (_MOST_KEPT if hash(key) in self._evicted else _FEWEST_KEPT):
            self._evicted.append(hash(self.popitem(last=False)[0]))
        self[key] = prepared


@dataclass(frozen=True, eq=False)
class Policy:
    """How calls choose their kernels. The tuner, the benchmark and the tests use their own."""

    forced: Mapping[str, Choice] = field(default_factory=dict)  # by pass; a call that it does not fit fails
    use_profiles: bool = True
    poison: bool = False  # fill results and scratch with NaN first, so that an unwritten element shows
    prepared: PreparedCalls = field(default_factory=PreparedCalls)

    def forced_pass(self, options: Options) -> str | None:
        """The pass that a forward call must take, if any."""
        if "decode" in self.forced and not options.training:
            return "decode"
        return "forward" if "forward" in self.forced else None


active = Policy()
# Each gives a context to be in while a kernel is launched.
watchers: list[Callable[[Prepared, Tensors], AbstractContextManager[Any]]] = []


@contextmanager
def using(policy: Policy) -> Iterator[None]:
    """For the whole process, since autograd runs the backward pass on a thread of its own."""
    global active
    before, active = active, policy
    try:
        yield
    finally:
        active = before


def is_plain(tensors: Tensors) -> bool:
    """Whether nothing needs to see a custom op. Running the pass directly then saves tens of microseconds."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (torch._C._is_torch_function_mode_enabled() and torch._C._dispatch_tls_is_dispatch_key_included(_EXPORTING))
    ):
        return False
    for tensor in tensors.values():
        if type(tensor) not in _PLAIN_CLASSES or tensor.is_nested or tensor.is_sparse or tensor.is_neg():
            return False
    return not tensor.is_meta


def in_context_parallel() -> bool:
    """`context_parallel` shards the sequence, and replaces SDPA with a function that passes K and V around."""
    module = sys.modules.get("torch.distributed.tensor.experimental._context_parallel._attention")
    return functional.scaled_dot_product_attention in getattr(module, "_replaced_functions", ())


def forward(tensors: Tensors, options: Options) -> Tensors:
    """Returns out, unless `tensors` has it; lse if it is wanted; and when training, statistics."""
    if functional.scaled_dot_product_attention is not PYTORCH_SDPA and in_context_parallel():
        raise FlashtuneError(
            "flashtune cannot run inside PyTorch's context_parallel: it would attend to this rank's shard alone. "
            "Use flashtune.distributed, or torch.nn.functional.scaled_dot_product_attention."
        )
    return _run("forward", tensors, options)


def backward(tensors: Tensors, options: Options) -> Tensors:
    """`tensors` also holds out, statistics, d_out and perhaps d_lse. Returns delta and the gradients."""
    strides = tensors["d_out"].stride()
    if strides[-1] != 1 or 0 in strides:  # as from out.sum(); a copy keeps it on the fast kernels
        tensors["d_out"] = tensors["d_out"].contiguous()
    tensors["statistics"] = tensors["statistics"].contiguous()
    if "d_lse" in tensors:
        tensors["d_lse"] = tensors["d_lse"].contiguous()
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
        if options.captured_gradients and tensors["q"].is_cuda:
            _refuse_atomics()
    return _run("backward", tensors, options)


def _refuse_atomics() -> None:
    reason = "PyTorch is set to be deterministic, but the gradients of a score_mod's tensors are summed in any order"
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise FlashtuneError(f"{reason}. Detach them, or pass the bias as attn_mask.")
    warn_once("captured gradients", f"{reason}.")


def _run(pass_: str, tensors: Tensors, options: Options) -> Tensors:
    """The hot path: one lookup, the allocations and the launch."""
    tf32 = tensors["q"].dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    key, results = [pass_, options, tf32, (options.cached or "block_table" in tensors) and is_latent_view(tensors)], {}
    for name, tensor in tensors.items():
        key += name, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15  # type: ignore[arg-type]
    prepared = active.prepared.get(tuple(key))
    if prepared is None:
        active.prepared.keep(tuple(key), prepared := _prepare(pass_, tensors, options, tf32))
    if prepared.gpu is not None and prepared.gpu == torch._C._cuda_getDevice():
        for name, shape, strides, dtype in prepared.allocations:
            results[name] = _empty_on_current_gpu(shape, strides, dtype)  # type: ignore[misc]
    else:
        for name, shape, strides, dtype in prepared.allocations:
            results[name] = torch.empty_strided(shape, strides, dtype=dtype, device=prepared.device)
    if active.poison:
        for result in results.values():
            result.fill_(float("nan") if result.is_floating_point() else 255)  # as bytes, 255 makes NaNs too
    if watchers and prepared.kernel:
        with ExitStack() as contexts:
            for watcher in watchers:
                contexts.enter_context(watcher(prepared, tensors))
            prepared.launch(tensors | results)
    else:
        prepared.launch(tensors | results)
    results.pop("scratch", None)
    return results


# Writes new_k and new_v into the cache. With a rotary embedding, returns rotated_q.
append = partial(_run, "append")


def _prepare(pass_: str, tensors: Tensors, options: Options, tf32: bool) -> Prepared:
    problem = problem_of(tensors, options, pass_ if pass_ == "backward" else active.forced_pass(options))
    call, q = replace(call_of(problem, layouts_of(tensors), options), tf32=tf32), tensors["q"]
    results = result_layouts(pass_, tensors, options)
    kernel: str | None = PLAIN_PYTORCH
    choice, passed_over = PLAIN_PYTORCH, {}
    launch: Callable[[Tensors], None]
    if pass_ != "append" and (q.numel() == 0 or problem.batch == 0):
        kernel, launch = None, partial(_fill_empty, tuple(results) if pass_ == "backward" else ("out", *results))
    elif uses_kernels(q):
        from . import dispatch  # it loads Triton

        device = dispatch.device_of(q.device)
        if pass_ == "append":
            selection = dispatch.select_append(call, device, options.cache_length, options.interleaved)
        else:
            selection = dispatch.select(call, device, active.forced.get(problem.pass_), active.use_profiles)
            if rest := decode_call(call):
                selection = dispatch.with_decode(selection, rest, device, active.use_profiles)
        kernel, launch = selection.choice.kernel, dispatch.launcher(selection, device, q.device)
        choice, passed_over = str(selection.choice), selection.passed_over
        if selection.plan.scratch_bytes or not q.is_cuda:  # the interpreter takes a pointer even into no scratch
            results["scratch"] = View.dense("scratch", "uint8", (selection.plan.scratch_bytes,))
    elif pass_ == "append":
        launch = partial(cpu_append.append, call, options.cache_length, options.interleaved)
    elif pass_ == "backward":
        launch = partial(cpu_attention.backward, call, options.some_keys)
    else:
        launch = partial(cpu_attention.forward, call)
    allocations = [(name, view.shape, view.strides, getattr(torch, view.dtype)) for name, view in results.items()]
    gpu = q.device.index if q.is_cuda and _empty_on_current_gpu else None
    return Prepared(call, kernel, launch, allocations, q.device, gpu, choice, passed_over)


def uses_kernels(q: Tensor) -> bool:
    if q.is_cuda or not ("TRITON_INTERPRET" in os.environ or os.environ.get("FLASHTUNE_KERNELS")):
        return q.is_cuda
    from . import dispatch

    dispatch.barred_families()  # a mistyped FLASHTUNE_KERNELS shows on any machine
    return bool(dispatch.INTERPRETED) and q.dtype != torch.float64


def _fill_empty(names: tuple[str, ...], tensors: Tensors) -> None:
    for name in names:
        tensors[name].fill_(float("-inf") if name == "lse" else 0)

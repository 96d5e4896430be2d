"""Runs one pass on real tensors. All that depends only on layouts and options is worked out once, as a `Bound`."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..core.call import Call, View
from ..core.counts import OURS, counts
from ..core.errors import FlashtuneError, warn_once
from ..core.kernel import Choice
from ..core.problem import DERIVATIVE_PASSES
from ..cpu import append as cpu_append
from ..cpu import attention as cpu_attention
from ..cpu import derivatives as cpu_derivatives
from ..cpu import topk as cpu_topk
from . import routes
from .describe import call_of, decode_call, layouts_of, problem_of, result_layouts
from .request import Options, Tensors
from .shape_class import Shaped

PLAIN_PYTORCH = "pytorch"  # the kernel's name on the CPU path
# It allocates on the current GPU, past PyTorch's dispatcher, in a fraction of the time.
_empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


@dataclass(frozen=True, eq=False)
class Policy:
    """How calls choose their kernels. The tuner, the benchmark and the tests use their own."""

    forced: Mapping[str, Choice] = field(default_factory=dict)  # by operation; a call that it does not fit fails
    use_profiles: bool = True
    poison: bool = False  # fill results and scratch with NaN first, so that an unwritten element shows
    known: routes.Recent = field(default_factory=routes.Recent)
    classes: routes.Recent = field(default_factory=partial(routes.Recent, 64))

    def forced_pass(self, options: Options) -> str | None:
        """The pass that a forward call must take, if any."""
        if "decode" in self.forced and not options.training:
            return "decode"
        return "forward" if "forward" in self.forced else None


active = Policy(known=routes.known)
# Each gives a context to be in while a kernel is launched.
watchers: list[Callable[["Bound", Tensors], AbstractContextManager[Any]]] = []


@contextmanager
def using(policy: Policy) -> Iterator[None]:
    """For the whole process, since autograd runs the backward pass on a thread of its own."""
    global active
    before, active, routes.known = active, policy, policy.known
    try:
        yield
    finally:
        active, routes.known = before, before.known


class _Recipe(NamedTuple):
    """What the layouts of a shape class share, as long as they take the same config and launches."""

    kernel: str | None  # None if there is nothing to compute
    choice: str  # the kernel with its config
    passed_over: dict[str, str]
    results: tuple[str, ...]
    launcher: Any = None  # given the numbers of one layout, it gives a function that takes the buffers


class Bound:
    """One pass, ready to run on tensors of given layouts."""

    def __init__(self, pass_: str, tensors: Tensors, options: Options) -> None:
        self._copied, self._poisons = [], active.poison
        if pass_ == "forward" and in_context_parallel():
            raise FlashtuneError(
                "flashtune cannot run inside PyTorch's context_parallel: it would attend to this rank's shard alone. "
                "Use flashtune.distributed, or torch.nn.functional.scaled_dot_product_attention."
            )
        if pass_ not in ("forward", "append"):
            self._copied = [place for place, item in enumerate(tensors.items()) if _needs_a_copy(*item)]
            tensors = dict(zip(tensors, self._copy([*tensors.values()]), strict=True))
            if torch.are_deterministic_algorithms_enabled():
                options = options._replace(deterministic=True)
                if options.captured_gradients and tensors["q"].is_cuda:
                    _refuse_atomics()
        self.inputs, self.device, self._shaped = (*tensors,), tensors["q"].device, Shaped(tensors, options)
        self.options = options
        self._how = pass_, tensors["q"].dtype is torch.float32 and routes.matmul_precision() == "tf32", active
        recipe, self._allocations, numbers = self._shaped.derive(_prepare, active.classes, *self._how)
        self.kernel, self.choice, self.passed_over, self.results, launcher = recipe
        self._launch = launcher(*numbers)
        self._is_forward, self._is_jvp = (pass_ == one and self.kernel is not None for one in ("forward", "jvp"))

    @cached_property
    def call(self) -> Call:
        layouts, options = self._shaped.request()
        return _call(layouts, options, *self._how)

    def run(self, *inputs: Tensor) -> list[Tensor]:
        """Takes the tensors that `inputs` names, and gives those that `results` names."""
        made = allocate(self._allocations, self.device)
        buffers = [*(self._copy([*inputs]) if self._copied else inputs), *made]
        if watchers or self._poisons:
            self._launch_watched(buffers)
        else:
            self._launch(buffers)
        # A JVP is a call of the program's, unless a backward pass runs it for a second derivative.
        if self._is_forward or (self._is_jvp and torch._C._current_graph_task_id() < 0):
            counts[OURS] += 1
        return made[: len(self.results)]  # without the scratch memory

    def _copy(self, inputs: list[Tensor]) -> list[Tensor]:
        for place in self._copied:
            inputs[place] = inputs[place].contiguous()
        return inputs

    def _launch_watched(self, buffers: list[Tensor]) -> None:
        for made in buffers[len(self.inputs) :] if self._poisons else ():
            made.fill_(float("nan") if made.is_floating_point() else 255)  # as bytes, 255 makes NaNs too
        launch, tensors = self._launch, dict(zip(self.inputs, buffers, strict=False))
        for watcher in watchers if self.kernel else ():
            launch = partial(_inside, watcher(self, tensors), launch)
        launch(buffers)


def allocate(layouts: Sequence[tuple[Any, Any, torch.dtype]], where: torch.device) -> list[Tensor]:
    """Each layout is a shape, strides and a dtype."""
    if (gpu := where.index) is not None and gpu == torch._C._cuda_getDevice():
        return [*starmap(_empty_on_current_gpu, layouts)]
    return [torch.empty_strided(shape, strides, dtype=dtype, device=where) for shape, strides, dtype in layouts]


def _inside(context: AbstractContextManager[Any], launch: Callable[[Any], None], buffers: list[Tensor]) -> None:
    with context:
        launch(buffers)


def in_context_parallel() -> bool:
    """`context_parallel` shards the sequence, and replaces SDPA with a function that passes K and V around."""
    module = sys.modules.get("torch.distributed.tensor.experimental._context_parallel._attention")
    return functional.scaled_dot_product_attention in getattr(module, "_replaced_functions", ())


def _needs_a_copy(name: str, tensor: Tensor) -> bool:
    if name == "d_out":  # as from out.sum(); a copy keeps it on the fast kernels
        return tensor.stride(-1) != 1 or 0 in tensor.stride()
    if name in ("t_q", "t_k", "t_v"):
        return tensor.stride(-1) != 1
    return name in ("statistics", "d_lse", "t_lse") and not tensor.is_contiguous()


def _refuse_atomics() -> None:
    reason = "PyTorch is set to be deterministic, but the gradients of a score_mod's tensors are summed in any order"
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise FlashtuneError(f"{reason}. Detach them, or pass the bias as attn_mask.")
    warn_once("captured gradients", f"{reason}.")


def _run(pass_: str, tensors: Tensors, options: Options) -> Tensors:
    key, inputs = (pass_, options, *tensors), (*tensors.values(),)
    bound = routes.recall(key, inputs) or routes.remember(key, inputs, Bound(pass_, tensors, options))
    return dict(zip(bound.results, bound.run(*inputs), strict=True))


# Gives out, unless the tensors include it; lse if it is wanted; and when training, statistics.
forward = partial(_run, "forward")
# Also takes out, statistics, d_out and perhaps d_lse. Gives the gradients and delta.
backward = partial(_run, "backward")
# Also takes t_q, t_k and t_v, and perhaps t_attn_mask and t_sinks. Gives out, lse, statistics, t_out and t_lse.
jvp = partial(_run, "jvp")
# Takes what the backward pass does, and the JVP's tangents. Gives the gradients' tangents, as d_q and so on.
double_backward = partial(_run, "double_backward")
# Writes new_k and new_v into the cache. With a rotary embedding, gives rotated_q.
append = partial(_run, "append")


def _call(layouts: Any, options: Options, pass_: str, tf32: bool, policy: Policy) -> Call:
    problem = problem_of(layouts, options, policy.forced_pass(options) if pass_ in ("forward", "append") else pass_)
    return replace(call_of(problem, layouts_of(layouts), options), tf32=tf32)


def _prepare(layouts: Any, options: Options, pass_: str, tf32: bool, policy: Policy) -> tuple[_Recipe, Any, Any]:
    """Also gives what changes with the sizes: the allocations, and the numbers for the recipe's launcher."""
    call, q, made = _call(layouts, options, pass_, tf32, policy), layouts["q"], result_layouts(pass_, layouts, options)
    recipe = _Recipe(PLAIN_PYTORCH, PLAIN_PYTORCH, {}, (*made,))
    numbers: tuple[Any, ...] = ()
    launch: Callable[[Tensors], None] | None = None
    if pass_ != "append" and (0 in q.shape or call.problem.batch == 0):
        recipe = recipe._replace(kernel=None)
        launch = partial(_fill_empty, (*made, "out") if "out" in layouts and pass_ == "forward" else (*made,))
    elif uses_kernels(q):
        from ..compiler.executable import Executable
        from . import ahead, dispatch  # these load Triton

        device = dispatch.device_of(q.device)
        if pass_ == "append":
            selection = dispatch.select_append(call, device, options.cache_length, options.interleaved)
        else:
            forced, is_usual = policy.forced.get(call.problem.operation), policy.use_profiles and not policy.forced
            on_miss = partial(ahead.start, pass_, layouts, options, tf32, device) if q.is_cuda and is_usual else None
            selection = dispatch.select(call, device, forced, policy.use_profiles, on_miss)
            if rest := decode_call(call):
                selection = dispatch.with_decode(selection, rest, device, policy.use_profiles, on_miss)
            if pass_ != "forward" or not options.training:
                ahead.finish()
        choice, plan = selection.choice, selection.plan
        recipe = recipe._replace(kernel=choice.kernel, choice=str(choice), passed_over=selection.passed_over)
        if plan.scratch_bytes or dispatch.INTERPRETED:  # the interpreter takes a pointer even into no scratch
            made["scratch"] = View.dense("scratch", "uint8", (plan.scratch_bytes,))
        if dispatch.INTERPRETED or not all(binary.abi for binary in selection.binaries):
            launch = dispatch.launcher(selection, device, q.device)
        else:
            executable = Executable(plan, selection.binaries, (*layouts, *made), q.device)
            recipe, numbers = recipe._replace(launcher=executable.bind), executable.layout
    else:
        launch = partial(_in_plain_pytorch, pass_, call, options)
    if launch is not None:
        hash((options, *layouts.values()))  # these launches keep their sizes, so they must not be symbolic
        recipe = recipe._replace(launcher=partial(_by_name, launch, (*layouts, *made)))
    return recipe, tuple((view.shape, view.strides, getattr(torch, view.dtype)) for view in made.values()), numbers


def _in_plain_pytorch(pass_: str, call: Call, options: Options, tensors: Tensors) -> None:
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        if options.topk:
            getattr(cpu_topk, "indexer" if call.problem.indexer else pass_)(call, tensors)
        elif pass_ == "append":
            cpu_append.append(call, options.cache_length, options.interleaved, tensors)
        elif pass_ == "backward":
            cpu_attention.backward(call, options.some_keys, tensors)
        elif pass_ in DERIVATIVE_PASSES:
            getattr(cpu_derivatives, pass_)(call, tensors)
        else:
            cpu_attention.forward(call, tensors)


def _by_name(launch: Callable[[Tensors], None], names: Sequence[str]) -> Callable[[Sequence[Tensor]], None]:
    return lambda buffers: launch(dict(zip(names, buffers, strict=True)))


def uses_kernels(q: Tensor) -> bool:
    if q.is_cuda or not ("TRITON_INTERPRET" in os.environ or os.environ.get("FLASHTUNE_KERNELS")):
        return q.is_cuda
    from . import dispatch

    dispatch.barred_families()  # a mistyped FLASHTUNE_KERNELS shows on any machine
    return bool(dispatch.INTERPRETED) and q.dtype != torch.float64


def _fill_empty(names: tuple[str, ...], tensors: Tensors) -> None:
    for name in names:
        tensors[name].fill_(float("-inf") if name == "lse" else 0)

"""The accuracy rule of docs/features.md: one for the tuner, the benchmark and the tests."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from ..api.attend import draw_seed
from ..runtime.request import output_dtype
from .derivatives import derivatives_of
from .inputs import Inputs
from .reference import reference
from .topk import indexer_refusal

_LARGE_SCORES = 2**28
_STATISTICS: dict[str, Callable[[Tensor], Tensor]] = {
    "largest": lambda x: x.abs().max(),
    "RMS": lambda x: x.square().mean().sqrt(),
}


class Checker:
    """Computes the references of some inputs once, and then checks any number of results."""

    def __init__(self, inputs: Inputs, d_lse: Tensor | None = None) -> None:
        problem, q = inputs.problem, inputs.tensors["q"]
        self._inputs, self._d_lse, self._dtype = inputs, d_lse, getattr(torch, output_dtype(q.dtype))
        with self._seeded():  # draws what `attend` will draw
            seed = draw_seed(q).tolist()
        large = problem.batch * problem.heads * problem.queries * problem.keys > _LARGE_SCORES
        self._wide = torch.float32 if large and q.dtype != torch.float32 else torch.float64
        self.expected = reference(inputs, self._wide, seed, d_lse)
        plain = reference(inputs, self._dtype, seed, d_lse)
        self._allowed = {name: self._allowance(name, result) for name, result in plain.items()}

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        device = self._inputs.tensors["q"].device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            generator.manual_seed(0)
            yield

    def _error(self, name: str, result: Tensor) -> Tensor:
        expected = self.expected[name]
        return (result.to(self._wide) - expected).where(result != expected, 0.0)

    def _allowance(self, name: str, plain: Tensor) -> dict[str, float]:
        if plain.numel() == 0:
            return {}
        eps = torch.finfo(self._dtype).eps
        # Where plain attention overflows, it earns nothing.
        plain_error, expected = (x.nan_to_num(0, 0, 0) for x in (self._error(name, plain), self.expected[name]))
        allowed = {}
        for label, statistic in _STATISTICS.items():
            floor = float(statistic(expected))
            if name.startswith("d_") and self._inputs.d_out.numel():  # saturated rows have gradients near 0
                floor = max(floor, float(statistic(self._inputs.d_out.to(self._wide))) / 64)
            allowed[label] = 2 * float(statistic(plain_error)) + eps * floor
        return allowed

    def flashtune_results(self) -> dict[str, Tensor]:
        """Run flashtune with the dropout mask that the references used."""
        with self._seeded():
            if self._inputs.tangents:
                return derivatives_of(Inputs.run, self._inputs)
            out, lse = self._inputs.run(return_lse=True)
        results = {"out": out.detach()} | ({} if lse is None else {"lse": lse.detach()})  # SDPA gives no LSE
        if leaves := self._inputs.leaves:
            incoming = [self._inputs.d_out, *([] if self._d_lse is None else [self._d_lse])]
            gradients = torch.autograd.grad([out, lse][: len(incoming)], list(leaves.values()), incoming)
            results |= {f"d_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
        return results

    def refusal(self, results: dict[str, Tensor], skip: tuple[str, ...] = ()) -> str | None:
        """How `results` break the rule, if they do."""
        for name, result in results.items():
            if name in skip:
                continue
            if result.shape != self.expected[name].shape:
                return f"{name} has shape {tuple(result.shape)}, not {tuple(self.expected[name].shape)}"
            error = self._error(name, result)
            for label, allowed in self._allowed[name].items():
                found = float(_STATISTICS[label](error))
                if not found <= allowed:
                    return f"{name}: {label} error {found:.3g}, where {allowed:.3g} is allowed"
        return None


class IndexChecker:
    """What `Checker` is for attention. An indexer's result is called `out`."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs

    @cached_property
    def expected(self) -> dict[str, Tensor]:
        """For comparing peers: flashtune's own choice, which `refusal` checks."""
        return self.flashtune_results()

    def flashtune_results(self) -> dict[str, Tensor]:
        return {"out": self._inputs.run()}

    def refusal(self, results: dict[str, Tensor], skip: tuple[str, ...] = ()) -> str | None:
        return indexer_refusal(self._inputs.problem, self._inputs.tensors, results["out"])


AnyChecker = Checker | IndexChecker


def checker_for(inputs: Inputs) -> AnyChecker:
    return IndexChecker(inputs) if inputs.problem.indexer else Checker(inputs)

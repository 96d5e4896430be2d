"""Lets CPU tensors take the whole way to a made-up driver, with binaries that are never compiled."""

from types import SimpleNamespace

import torch

from flashtune.compiler import executable, launcher
from flashtune.compiler.compile import Binary
from flashtune.compiler.signature import leaves, variant_of
from flashtune.core.plan import TensorMap
from flashtune.hardware.cards import CARDS
from flashtune.runtime import dispatch, passes


def install(monkeypatch, driver, card="h200"):
    """`driver` has the three functions that a launch calls. Its `formats` get each binary's parameters."""
    device, variants = CARDS[card].device, {}

    def binary_of(launch):
        boxes = [(leaf.block, 3) for _, leaf in leaves(launch.arguments) if isinstance(leaf, TensorMap)]
        binary = Binary(launch.name, b"", 0, 0, launcher.ABI(128, boxes))
        context.loaded[binary] = variants.setdefault(variant_of(launch), 1 + len(variants))
        driver.formats[context.loaded[binary]] = [form for form, _ in launcher._parameters(launch)]
        return binary

    context = SimpleNamespace(loaded={}, counter=lambda stream: 4096)
    gpu = SimpleNamespace(current_context=lambda: context)
    monkeypatch.setattr(passes, "uses_kernels", lambda q: True)
    monkeypatch.setattr(dispatch, "INTERPRETED", False)
    monkeypatch.setattr("flashtune.kernels.common.gluon_base.INTERPRETED", False)
    monkeypatch.setattr("flashtune.integrations.switch.verdict.INTERPRETED", True)
    monkeypatch.setattr(dispatch, "device_of", lambda where: device)
    monkeypatch.setattr(dispatch, "compile_plan", lambda plan, _: [*map(binary_of, plan.launches)])
    monkeypatch.setattr(executable, "open_gpu", lambda index: gpu)
    monkeypatch.setattr(executable, "libcuda", lambda: driver)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)

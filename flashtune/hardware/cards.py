"""Cards that can be tuned for without being present, from their datasheets."""

import re
from dataclasses import dataclass

from ..core.device import Device
from ..core.errors import UsageError

_MIB = 2**20
# Shared memory of an SM, by compute capability. A block may have all but 1 KiB of it.
_SHARED_KIB = {80: 164, 86: 100, 89: 100, 90: 228, 100: 228, 120: 100}


@dataclass(frozen=True)
class Card:
    """A device and its datasheet's ceilings."""

    device: Device
    bandwidth_gbs: float
    tflops: float


def _card(name: str, capability: int, sms: int, l2_mib: int, memory_gib: int, bandwidth_gbs: int, tflops: int) -> Card:
    shared = _SHARED_KIB[capability] * 1024
    device = Device(name, capability, sms, shared, shared - 1024, l2_mib * _MIB, memory_gib * 1024 * _MIB)
    return Card(device, bandwidth_gbs, tflops)


CARDS = {
    "a100": _card("NVIDIA A100-SXM4-80GB", 80, 108, 40, 80, 2039, 312),
    "a100-40gb": _card("NVIDIA A100-SXM4-40GB", 80, 108, 40, 40, 1555, 312),
    "a10": _card("NVIDIA A10", 86, 72, 6, 24, 600, 125),
    "a6000": _card("NVIDIA RTX A6000", 86, 84, 6, 48, 768, 155),
    "rtx3090": _card("NVIDIA GeForce RTX 3090", 86, 82, 6, 24, 936, 71),
    "l4": _card("NVIDIA L4", 89, 58, 48, 24, 300, 121),
    "l40s": _card("NVIDIA L40S", 89, 142, 96, 48, 864, 362),
    "rtx4090": _card("NVIDIA GeForce RTX 4090", 89, 128, 72, 24, 1008, 165),
    "h100": _card("NVIDIA H100 80GB HBM3", 90, 132, 50, 80, 3352, 989),
    "h100-pcie": _card("NVIDIA H100 PCIe", 90, 114, 50, 80, 2039, 756),
    "h20": _card("NVIDIA H20", 90, 78, 60, 96, 4023, 148),
    "gh200": _card("NVIDIA GH200 480GB", 90, 132, 60, 96, 4023, 989),
    "h200": _card("NVIDIA H200", 90, 132, 60, 141, 4814, 989),
    "b200": _card("NVIDIA B200", 100, 148, 126, 180, 7700, 2250),
    "rtx5090": _card("NVIDIA GeForce RTX 5090", 120, 170, 96, 32, 1792, 210),
    "rtx-pro-6000": _card("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 120, 188, 128, 96, 1792, 504),
}

# What the portable kernels plan for on CPU tensors. Few SMs, since the interpreter runs programs one by one.
INTERPRETER = Device("Triton's interpreter", 89, 4, 100 * 1024, 99 * 1024, 4 * _MIB, 2**34)


def known_card(name: str) -> Card:
    """By short name, in any case, with or without spaces and dashes; or by the full name."""

    def plain(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower()))

    for short, card in CARDS.items():
        if plain(name) in (plain(short), plain(card.device.name)):
            return card
    raise UsageError(f"unknown card {name!r}; choose one of {', '.join(CARDS)}")


def _model(name: str) -> list[str]:
    """Its first word with a digit, such as H100."""
    return re.findall(r"[A-Z]*\d+[A-Z]*", name)[:1]


def card_for(device: Device) -> Card:
    """The datasheet of a card that is present, or a guess from the nearest known one. Good enough to order configs.

    A part of a card, such as a MIG slice, has few SMs. So the model in the name counts for more than their number.
    """
    name = device.name.partition(" MIG ")[0]

    def distance(card: Card) -> tuple[int, ...]:
        known = card.device
        is_other_model = _model(known.name) != _model(name)
        # The H20's tensor cores are throttled, so it stands for no other model.
        unlike = is_other_model + (is_other_model and card is CARDS["h20"])
        return abs(known.capability - device.capability), known.name != name, unlike, abs(known.sms - device.sms)

    like = min(CARDS.values(), key=distance)
    share = device.sms / like.device.sms
    return Card(device, like.bandwidth_gbs * share, like.tflops * share)

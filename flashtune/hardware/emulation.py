"""FLASHTUNE_EMULATE=CARD: kernels are planned and compiled to PTX for that card, and run on the GPU at hand."""

import os

from ..core.device import Device, EmulatedDevice
from ..core.errors import FlashtuneError, UsageError
from .cards import known_card

VARIABLE = "FLASHTUNE_EMULATE"


def emulated_card() -> Device | None:
    if not (name := os.environ.get(VARIABLE, "").strip()):
        return None
    try:
        return known_card(name).device
    except UsageError as error:
        raise UsageError(f"{VARIABLE} names an {error}") from None


def planned_device(host: Device) -> Device:
    """What calls on `host` plan for. An emulated card says so in its name, which every report then shows."""
    card = emulated_card()
    if card is None:
        return host
    # PTX for 8.x runs on any later card. From 9.0 on, Triton uses instructions that only one architecture has.
    has_instructions = card.capability == host.capability or card.capability < min(host.capability, 90)
    if not has_instructions or card.shared_per_block > host.shared_per_block:
        lacked = "shared memory" if has_instructions else "instructions"
        raise FlashtuneError(f"{VARIABLE} names {card.name}, but {host.name} lacks its {lacked}; unset the variable")
    name, shared = f"{card.name} (emulated on {host.name})", (card.shared_per_sm, card.shared_per_block)
    of_the_host = host.l2_bytes, host.memory_bytes, host.capability, host.shared_per_sm
    return EmulatedDevice(name, card.capability, host.sms, *shared, *of_the_host)

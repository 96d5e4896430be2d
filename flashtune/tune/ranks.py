"""Talks to the other ranks under torchrun. Alone, a process is the only rank."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as distributed

from ..core.errors import FlashtuneError, brief

Item = TypeVar("Item")


def rank() -> int:
    return int(os.environ["RANK"]) if under_torchrun() else 0


def under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and {"RANK", "LOCAL_RANK", "MASTER_ADDR"} <= os.environ.keys()


@contextmanager
def joined() -> Iterator[None]:
    """Joins the process group. It uses gloo, so that no rank's GPU is disturbed while it is timing."""
    if not under_torchrun():
        yield
        return
    stdout = os.dup(1)
    os.dup2(2, 1)  # in torch 2.10 gloo greets on stdout, which would spoil `--json`
    try:
        distributed.init_process_group("gloo", timeout=timedelta(days=1))
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def gather(item: Item) -> list[Item]:
    """Every rank's item, in order."""
    if not under_torchrun():
        return [item]
    items: list[Any] = [None] * distributed.get_world_size()
    try:
        distributed.all_gather_object(items, item)
    except RuntimeError as error:
        raise FlashtuneError(f"another rank has stopped ({brief(error)}); what this one finished is stored") from None
    return items

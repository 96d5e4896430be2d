"""How every script here gives its figures: as JSON on stdout, which is stored in results/ as it is."""

import json
import sys
from collections.abc import Iterable
from importlib import import_module

import torch

Row = dict[str, str | float]  # by column. Numbers are rounded as the manual should show them.


def report(caption: str, rows: Iterable[Row], packages: Iterable[str] = ()) -> None:
    """Each row also goes to stderr as it comes. `packages` are those whose versions matter, beside torch and triton."""
    found = []
    for row in rows:
        print(*(f"{column}: {value}" for column, value in row.items()), sep=" | ", file=sys.stderr, flush=True)
        found.append(row)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    versions = {name: import_module(name).__version__ for name in ("torch", "triton", *packages)}
    print(json.dumps({"device": device, "versions": versions, "caption": caption, "rows": found}, indent=2))

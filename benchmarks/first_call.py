"""Seconds that flashtune adds to the first training step of a small GPT. Needs a GPU, and an idle host.

    python benchmarks/first_call.py [--against ANOTHER_CHECKOUT]

Each figure comes from a fresh process. They all import PyTorch at once, and then take their steps in turn.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from report import Row, report
from torch import Tensor

HERE = Path(__file__).resolve().parents[1]
DEVICE, BATCH, HEADS, FIRST_LENGTH = "cuda", 4, 12, 1000
LATER_LENGTHS = 1024, 17, 64, 100, 333, 2048, 9000


def attention(name: str) -> Callable[..., Tensor]:
    if name == "pytorch":
        return torch.nn.functional.scaled_dot_product_attention
    import flashtune

    return flashtune.scaled_dot_product_attention


def now() -> float:
    torch.accelerator.synchronize()
    return time.perf_counter()


def take_steps(name: str, dim: int) -> None:
    """Runs in the child. It is told on stdin when to begin, and whether to go on to other lengths."""
    width, like = HEADS * dim, {"device": DEVICE, "dtype": torch.bfloat16}
    layers = [[torch.nn.Linear(width, n * width, **like) for n in (3, 1)] for _ in range(2)]
    tokens, cache = torch.randn(BATCH, max(LATER_LENGTHS), width, **like), Path(os.environ["TRITON_CACHE_DIR"])

    def step(length: int) -> float:
        began, x = now(), tokens[:, :length]
        for inward, outward in layers:
            q, k, v = inward(x).view(BATCH, length, 3, HEADS, dim).permute(2, 0, 3, 1, 4)
            x = x + outward(attention(name)(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        x.float().square().mean().backward()
        return now() - began

    print(now(), flush=True)
    lengths = json.loads(input())
    first, files = step(FIRST_LENGTH), set(cache.rglob("*"))
    later = max(map(step, lengths), default=0)
    print(json.dumps([first, later, len(set(cache.rglob("*")) - files)]), flush=True)


def start(name: str, dim: int, tree: Path, cache: Path) -> subprocess.Popen[str]:
    paths = os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, sys.argv[0], "--child", name, str(dim)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def result_of(child: subprocess.Popen[str], lengths: tuple[int, ...] = ()) -> list[float]:
    said = child.communicate(json.dumps(lengths))[0]
    if child.returncode:
        raise SystemExit(f"a process ended with status {child.returncode}")
    return json.loads(said)


def rows(dims: list[int], against: Path | None, folder: Path) -> Iterator[Row]:
    children = {}
    for dim in dims:
        runs = {"pytorch": (HERE, "unused"), "other": (against, "other"), "empty": (HERE, "own")}
        runs |= {"warm": (HERE, "own"), "moved": (HERE, "moved")}
        children[dim] = {
            name: start(name, dim, tree, folder / f"{cache}-{dim}") for name, (tree, cache) in runs.items() if tree
        }
    for child in (child for group in children.values() for child in group.values()):
        child.stdout.readline()
    for dim, group in children.items():
        pytorch = result_of(group["pytorch"])[0]
        other = result_of(group["other"])[0] - pytorch if against else None
        (empty, later, new_files), warm = result_of(group["empty"], LATER_LENGTHS), result_of(group["warm"])[0]
        (folder / f"own-{dim}").rename(folder / f"moved-{dim}")
        added = {"empty cache": empty, "warm cache": warm, "moved cache": result_of(group["moved"])[0]}
        row: Row = {"head dim": dim, "PyTorch's step": round(pytorch, 2)}
        row |= {column: round(seconds - pytorch, 2) for column, seconds in added.items()}
        if other is not None:
            row |= {"other checkout, empty cache": round(other, 2), "ratio": round((empty - pytorch) / other, 2)}
        yield row | {"slowest later step": round(later, 2), "files written later": new_files}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="a checkout of another release")
    parser.add_argument("--head-dims", type=int, nargs="+", default=[64, 128])
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return take_steps(arguments.child[0], int(arguments.child[1]))
    against = arguments.against and arguments.against.resolve()
    if against and not (against / "flashtune").is_dir():
        parser.error(f"{against} has no folder flashtune; --against takes the root of a checkout")
    for tree in filter(None, (HERE, against)):  # as pip does when it installs
        for package in ("flashtune", "kernels"):
            compileall.compile_dir(tree / package, quiet=2)
    with tempfile.TemporaryDirectory() as folder:
        caption = "Seconds that flashtune adds to a first training step, and the later steps at other lengths."
        report(caption, rows(arguments.head_dims, against, Path(folder)))


if __name__ == "__main__":
    main()

"""Rewrites the tables of figures in the manual and the README from results/. It needs only Python.

In a page, a table stands between `<!-- table: KIND ARGUMENTS -->` and `<!-- end -->`. KIND is a function of `KINDS`.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results"
PAGES = ROOT / "README.md", ROOT / "docs/performance.md"

_PLAIN_SCRIPTS = "sustained_load fp8_error host_time ring_compute planted trace_overhead long_topk"
# The command that prints each file of results/.
RUNS = {
    "training": "flashtune bench --json --suite forward,backward,deterministic,dims "
    "--peers cudnn,fa2,efficient,fa3,fa4",
    "models": "flashtune bench --json --suite models,decode,caches --peers cudnn,fa2,fa3",
    "features": "flashtune bench --json --suite features,custom,bias,fp32,serving,mla,fp8",
    "peaks": "flashtune bench --json --suite peaks --peers none",
    "a100": "FLASHTUNE_EMULATE=a100 flashtune bench --json --suite older,features,decode,fp32 --peers fa2,efficient",
    "rtx4090": "FLASHTUNE_EMULATE=rtx4090 flashtune bench --json --suite older,decode --peers fa2",
    **{name: f"python benchmarks/{name}.py" for name in _PLAIN_SCRIPTS.split()},
    "first_call": "python benchmarks/first_call.py --head-dims 64 --against CHECKOUT_OF_0.2.0",
    "programs": "python benchmarks/programs.py --seconds 2.5",
    "model_benchmark": "python benchmarks/model_benchmark.py --rounds 3",
    "tuner_quality": "python benchmarks/tuner_quality.py",
    "tuner_quality_rtx4090": "FLASHTUNE_EMULATE=rtx4090 python benchmarks/tuner_quality.py 0 2",
    "tuner_quality_a100": "FLASHTUNE_EMULATE=a100 python benchmarks/tuner_quality.py 1 2",
}
HEADLINES = {
    "forward": ("training", "forward"),
    "backward": ("training", "backward"),
    "head dims 192/128, 72 and 32, few keys and short sequences": ("training", "dims"),
    "custom masks": ("features", "custom"),
    "dense biases": ("features", "bias"),
    "decoding": ("models", "decode"),
    "serving steps": ("features", "serving"),
    "MLA decoding": ("features", "mla"),
    "FP8 prefill": ("features", "fp8"),
}
SHAPE = "batch × length, heads × dim"
OWN = "tuned", "untuned"  # the first is what a call takes, with the bundled profile
Json = dict[str, Any]


def load(run: str) -> Json:
    """Numbers keep the digits that they were stored with."""
    return json.loads((RESULTS / f"{run}.json").read_text("utf-8"), parse_float=Decimal)


def cases(run: str, suite: str) -> list[Json]:
    found = [case for case in load(run)["cases"] if case["workload"] == suite]
    return found or sys.exit(f"{run}.json lacks the suite {suite}; store the output of: {RUNS[run]}")


def markdown(rows: Iterable[Json]) -> str:
    """A row is a dict by column. A column in which no row has a value is left out."""
    rows = [{column: value for column, value in row.items() if value is not None} for row in rows]
    columns = list(dict.fromkeys(column for row in sorted(rows, key=len, reverse=True) for column in row))
    cells = [[row.get(column, "") for column in columns] for row in rows]
    texts = [[cell if isinstance(cell, str) else f"{cell:,}" for cell in line] for line in [columns, *cells]]
    header, *lines = (f"| {' | '.join(line)} |".replace("  ", " ") for line in texts)
    return "\n".join([header, "|---" * len(columns) + "|", *lines])


def figure(case: Json, name: str = "tuned", field: str = "time_us") -> int | Decimal | None:
    value = case["results"].get(name, {}).get(field)
    return value and round(value, 1 if value < 100 else None)


def multiple(value: Decimal | None) -> str | None:
    return f"{value:.2f}×" if value else None


def speedup(case: Json, named: bool = False) -> str | None:
    peer = case["fastest_peer"]
    ratio = peer and multiple(case["results"][peer]["speedup"])
    return f"{ratio} {peer}" if ratio and named else ratio


def shape(case: Json) -> str:
    problem = case["problem"]

    def pair(first: str, second: str) -> str:
        return "/".join(dict.fromkeys(str(problem[name]) for name in (first, second)))

    queries, keys = (f"{n:,}" if n % 1024 else f"{n // 1024}k" for n in (problem["queries"], problem["keys"]))
    length = keys if queries in (keys, "1") else f"{queries} queries, {keys} keys"
    parts = [f"{problem['batch']:,} × {length}", f"{pair('heads', 'kv_heads')} × {pair('head_dim', 'v_dim')}"]
    parts += ["fp16"] * (problem["dtype"] == "float16") + ["causal"] * problem.get("causal", False)
    return ", ".join(parts)


def label(case: Json, by: str) -> Json:
    """The first cell of a row: the case's `title`, its `shape` or `both`."""
    title = "" if by == "shape" else case["title"]
    return {"case": title} if by == "title" else {SHAPE: ": ".join(filter(None, [title, shape(case)]))}


def summary(run: str, suite: str) -> Json:
    return load(run)["speedups"].get(suite, {}).get("fastest peer", {})


def with_mean(rows: Iterable[Json], run: str, suite: str) -> str:
    mean = multiple(summary(run, suite).get("geometric_mean"))
    return markdown(rows) + (f"\n\nThe geometric mean is {mean}." if mean else "")


def peers(run: str, suite: str, by: str, field: str = "time_us") -> str:
    """Each implementation's figure, and the speed-up over the fastest peer."""
    found = cases(run, suite)
    names = dict.fromkeys(n for case in found for n in case["results"] if n not in OWN and figure(case, n, field))
    columns = {"flashtune": "tuned"} | {name: name for name in names}
    rows = (
        label(case, by)
        | {column: figure(case, name, field) or "" for column, name in columns.items()}
        | {"speed-up": speedup(case, named=not names)}
        for case in found
    )
    return with_mean(rows, run, suite)


def passes(run: str, suite: str) -> str:
    """For a suite that has each shape's forward pass and then its backward pass."""
    found = cases(run, suite)
    rows = (
        label(forward, "both")
        | {"forward, µs": figure(forward), "forward speed-up": speedup(forward, named=True)}
        | {"backward, µs": figure(backward), "backward speed-up": speedup(backward, named=True)}
        for forward, backward in zip(found[::2], found[1::2], strict=True)
    )
    return with_mean(rows, run, suite)


def speedups(suite: str, *runs: str) -> str:
    """One suite on several emulated cards."""
    rows: dict[str, Json] = {}
    for run in runs:
        card = load(run)["device"].partition(" (")[0]
        for case in cases(run, suite):
            row = rows.setdefault(case["case"], label(case, "shape") | {"pass": case["case"].split()[0]})
            row[f"as {card}"] = speedup(case, named=True)
    return markdown(rows.values())


def bandwidths(run: str, suite: str) -> str:
    return markdown(label(c, "title") | {"µs": figure(c), "GB/s": figure(c, field="gbs")} for c in cases(run, suite))


def peaks(run: str) -> str:
    """Each shape comes first with plain scores. A result may hold its ratio to that in place of its time."""
    rows: list[Json] = []
    for case in cases(run, "peaks"):
        result, lead = case["results"]["tuned"], re.search(r"key \d+ leads by \d+", case["case"])
        if lead is None:
            plain_us = result["time_us"]
            rows.append(label(case, "shape") | {"plain scores, µs": figure(case)})
        else:
            rows[-1][f"{lead[0]} nats"] = multiple(result.get("over_plain") or result["time_us"] / plain_us)
    return markdown(rows)


def script(*runs: str) -> str:
    """What a script gave to `report`."""
    return f"{load(runs[0])['caption']}\n\n{markdown(row for run in runs for row in load(run)['rows'])}"


def programs() -> str:
    return markdown(
        {"program": row["program"], "speed-up": multiple(row["speed-up"])} for row in load("programs")["rows"]
    )


def headlines() -> str:
    columns = {"geometric mean": "geometric_mean", "worst case": "worst"}
    return markdown(
        {"suite": title} | {column: multiple(summary(*place)[field]) for column, field in columns.items()}
        for title, place in HEADLINES.items()
    )


def runs() -> str:
    def release(version: str | int) -> str:
        """cuDNN's is a number, such as 91900."""
        return f"{version // 10000}.{version // 100 % 100}" if isinstance(version, int) else version.partition("+")[0]

    def row(run: str, results: Json) -> Json:
        versions = ", ".join(f"{name} {release(version)}" for name, version in results["versions"].items() if version)
        return {"file": f"`{run}.json`", "command": f"`{RUNS[run]}`", "card": results["device"], "versions": versions}

    return markdown(row(run, load(run)) for run in RUNS)


KINDS: dict[str, Callable[..., str]] = {
    kind.__name__: kind for kind in (peers, passes, speedups, bandwidths, peaks, script, programs, headlines, runs)
}


def rewritten(page: str) -> str:
    def table(found: re.Match[str]) -> str:
        kind, *arguments = found[2].split()
        return f"{found[1]}\n\n{KINDS[kind](*arguments)}\n\n<!-- end -->"

    return re.sub(r"(<!-- table: (.*?) -->).*?<!-- end -->", table, page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(rewritten(path.read_text("utf-8")), "utf-8")

"""Rewrites the tables of figures in the manual and the README from results/. It needs only Python.

In a page, a table stands between `<!-- table: KIND ARGUMENTS -->` and `<!-- end -->`. KIND is a function of `KINDS`.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path
from statistics import geometric_mean
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results"
PAGES = ROOT / "README.md", ROOT / "docs/performance.md"

_PLAIN_SCRIPTS = "sustained_load fp8_error long_topk derivatives host_time trace_overhead vllm_engine ring_compute"
_FLASHINFER = ",".join(f"flashinfer{kind}" for kind in ("", "-fa3", "-persistent", "-xqa", "-cascade", "-cascade-fa3"))


def _bench(suites: str, peers: str) -> str:
    return f"flashtune bench --json --suite {suites} --peers {peers}"


# The command that prints each file of results/.
RUNS = {
    "training": _bench("forward,backward,deterministic", "cudnn,fa2,fa3,fa4"),
    "models": _bench("dims,models", "cudnn,efficient,fa3,fa4"),
    "wide": _bench("wide", "efficient,ffpa,cudnn-open"),
    "ffpa": _bench("wide", "ffpa"),
    "features": _bench("features,custom,bias,fp32,gaps", "cudnn,fa2,efficient,fa3,fa4,flex"),
    "peaks": _bench("peaks", "none"),
    "decoding": _bench("decode,caches,fp8", "cudnn,fa3"),
    "serving": _bench("serving,prefix,mla", f"fa3,flash-mla,{_FLASHINFER}"),
    "sparse": _bench("topk,indexer", "cudnn-sparse,attn-gym,flash-mla-sparse,fa3-sparse"),
    "higher_order": _bench("derivatives", "math"),
    "sweep": _bench("sweep --seed 2", "cudnn,efficient,sdpa-mask,fa2,torch-varlen,fa3,fa4,flash-mla,flex"),
    "a100": "FLASHTUNE_EMULATE=a100 " + _bench("older,features,decode,fp32", "fa2,efficient"),
    "rtx4090": "FLASHTUNE_EMULATE=rtx4090 " + _bench("older,decode", "fa2"),
    **{name: f"python benchmarks/{name}.py" for name in _PLAIN_SCRIPTS.split()},
    "planted": "python benchmarks/planted.py --only causal pack graph einsum multi_head nothing",
    "first_call": "python benchmarks/first_call.py --head-dims 64",
    "programs": "python benchmarks/programs.py --seconds 6",
    "model_benchmark": "python benchmarks/model_benchmark.py --rounds 3",
    "tuner_quality": "python benchmarks/tuner_quality.py 0 3",
}
HEADLINES = {
    "forward": ("training", "forward"),
    "backward": ("training", "backward"),
    "both passes of eight real models": ("models", "models"),
    "head dims 192/128, 72 and 32, few keys and short sequences": ("models", "dims"),
    "head dim 512": ("wide+ffpa", "wide"),
    "custom masks": ("features", "custom"),
    "dense biases": ("features", "bias"),
    "decoding": ("decoding", "decode"),
    "serving steps": ("serving", "serving"),
    "shared prefixes, against a peer that is told the groups": ("serving", "prefix"),
    "MLA decoding": ("serving", "mla"),
    "FP8 prefill": ("decoding", "fp8"),
}
SHAPE = "batch × length, heads × dim"
OWN = "tuned", "untuned"  # the first is what a call takes, with the bundled profile
Json = dict[str, Any]


def load(run: str) -> Json:
    """Numbers keep the digits that they were stored with."""
    return json.loads((RESULTS / f"{run}.json").read_text("utf-8"), parse_float=Decimal)


def cases(run: str, suite: str) -> list[Json]:
    """Of several runs, joined by `+`, each case comes from the one in which a peer did best."""
    if "+" in run:
        by_run = (cases(one, suite) for one in run.split("+"))
        return [min(same, key=lambda case: case["speedup"]) for same in zip(*by_run, strict=True)]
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


def multiple(value: Decimal | float | None) -> str | None:
    return f"{value:.2f}×" if value else None


def speedup(case: Json, named: bool = False) -> str | None:
    ratio = multiple(case["speedup"])
    return f"{ratio} {case['fastest_peer']}" if ratio and named else ratio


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


def summary(found: list[Json]) -> Json:
    """Over the cases that a peer ran."""
    ratios = [float(case["speedup"]) for case in found if case["speedup"]]
    return {"geometric mean": multiple(geometric_mean(ratios)), "worst case": multiple(min(ratios))}


def with_mean(rows: Iterable[Json], found: list[Json]) -> str:
    return f"{markdown(rows)}\n\nThe geometric mean is {summary(found)['geometric mean']}."


def pass_of(case: Json) -> Json:
    return {"pass": case["case"].split()[0]}


def peers(run: str, suite: str, by: str, field: str = "time_us") -> str:
    """Each implementation's figure, and the speed-up over the fastest peer."""
    found = cases(run, suite)
    names = dict.fromkeys(n for case in found for n in case["results"] if n not in OWN and figure(case, n, field))
    columns = {"flashtune": "tuned"} | {name: name for name in names}
    rows = (
        label(case, by)
        | {column: figure(case, name, field) or "" for column, name in columns.items()}
        | {"speed-up": speedup(case)}
        for case in found
    )
    return with_mean(rows, found)


def fastest(run: str, suite: str, by: str) -> str:
    """For suites with many peers, or of unlike cases: only the fastest peer, and no mean."""
    found = cases(run, suite)
    are_steps = all(case["problem"].get("step") for case in found)
    return markdown(
        label(case, by)
        | ({} if are_steps else pass_of(case))
        | {"flashtune, µs": figure(case), "fastest peer, µs": figure(case, case["fastest_peer"])}
        | {"speed-up": speedup(case, named=True)}
        for case in found
    )


def passes(run: str, suite: str) -> str:
    """For a suite that has each shape's forward pass and then its backward pass."""
    found = cases(run, suite)
    rows = (
        label(forward, "both")
        | {"forward, µs": figure(forward), "forward speed-up": speedup(forward, named=True)}
        | {"backward, µs": figure(backward), "backward speed-up": speedup(backward, named=True)}
        for forward, backward in zip(found[::2], found[1::2], strict=True)
    )
    return with_mean(rows, found)


def speedups(suite: str, *runs: str) -> str:
    """One suite on several emulated cards."""
    rows: dict[str, Json] = {}
    for run in runs:
        card = load(run)["device"].partition(" (")[0]
        for case in cases(run, suite):
            row = rows.setdefault(case["case"], label(case, "shape") | pass_of(case))
            row[f"as {card}"] = speedup(case, named=True)
    return markdown(rows.values())


def bandwidths(run: str, suite: str) -> str:
    return markdown(label(c, "title") | {"µs": figure(c), "GB/s": figure(c, field="gbs")} for c in cases(run, suite))


def peaks(run: str) -> str:
    """Each shape comes first with plain scores."""
    rows: list[Json] = []
    for case in cases(run, "peaks"):
        result, lead = case["results"]["tuned"], re.search(r"key \d+ leads by \d+", case["case"])
        if lead is None:
            plain_us = result["time_us"]
            rows.append(label(case, "shape") | {"plain scores, µs": figure(case)})
        else:
            rows[-1][f"{lead[0]} nats"] = multiple(result["time_us"] / plain_us)
    return markdown(rows)


def sweep(run: str) -> str:
    """By kind of problem. A padded batch counts only if `sdpa-mask`, which suits it best, was among the peers."""
    raced = (case for case in cases(run, "sweep") if case["speedup"])
    found = [case for case in raced if case["problem"].get("mask") != "keys" or "sdpa-mask" in case["results"]]
    kinds: dict[str, list[Json]] = {}
    for case in found:
        kinds.setdefault(case["title"].partition(": ")[2], []).append(case)
    groups = *sorted(kinds.items(), key=lambda kind: kind[0].lower()), ("all", found)
    return markdown({"kind": kind, "problems": len(some)} | summary(some) for kind, some in groups)


def script(run: str) -> str:
    """What a script gave to `report`."""
    return f"{load(run)['caption']}\n\n{markdown(load(run)['rows'])}"


def programs() -> str:
    return markdown(
        {"program": row["program"], "speed-up": multiple(row["speed-up"])} for row in load("programs")["rows"]
    )


def headlines() -> str:
    return markdown({"suite": title} | summary(cases(*place)) for title, place in HEADLINES.items())


def runs() -> str:
    def release(version: str | int) -> str:
        """cuDNN's is a number, such as 91900."""
        return f"{version // 10000}.{version // 100 % 100}" if isinstance(version, int) else version.partition("+")[0]

    def row(run: str, results: Json) -> Json:
        versions = ", ".join(f"{name} {release(version)}" for name, version in results["versions"].items() if version)
        return {"file": f"`{run}.json`", "command": f"`{RUNS[run]}`", "card": results["device"], "versions": versions}

    return markdown(row(run, load(run)) for run in RUNS)


KINDS: dict[str, Callable[..., str]] = {
    kind.__name__: kind
    for kind in (peers, fastest, passes, speedups, bandwidths, peaks, sweep, script, programs, headlines, runs)
}


def rewritten(page: str) -> str:
    def table(found: re.Match[str]) -> str:
        kind, *arguments = found[2].split()
        return f"{found[1]}\n\n{KINDS[kind](*arguments)}\n\n<!-- end -->"

    return re.sub(r"(<!-- table: (.*?) -->).*?<!-- end -->", table, page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(rewritten(path.read_text("utf-8")), "utf-8")

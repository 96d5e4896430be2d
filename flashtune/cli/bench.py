"""flashtune bench"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import FlashtuneError, UsageError
from .options import Config, Json, Models, Quick, chosen_workloads
from .output import counted, figure, print_json, print_table, progress, say, size, warn

if TYPE_CHECKING:
    from ..bench.suites import Case

_ROUNDS = 3
_SUITES = (
    "forward, backward, deterministic, dims, wide, older, fp32, features, custom, bias, models, gaps, derivatives, "
    "peaks, decode, caches, serving, prefix, mla, fp8, topk, topk-overlap, indexer and sweep"
)
_SWEEP, _SEED, _COUNT = "sweep", 0, 100


def bench(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND]", help="A program to time without and with the switch.")
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(metavar="N", min=2, help=f"Run the program so often each way. {_ROUNDS} by default.")
    ] = None,
    suites: Annotated[
        list[str] | None,
        typer.Option("--suite", metavar="NAME", help=f"One or more of {_SUITES}."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help=f"Which random problems suite sweep draws; by default {_SEED}.")
    ] = None,
    count: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=10_000, help=f"How many it draws; by default {_COUNT}.")
    ] = None,
    quick: Quick = False,
    config: Config = None,
    models: Models = None,
    peers: Annotated[
        str | None, typer.Option(metavar="NAMES", help="Only these peers, such as cudnn,fa2; or `none`.")
    ] = None,
    device: Annotated[str, typer.Option(metavar="N", help="The index of the GPU.")] = "0",
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the results, as PNG, SVG or PDF.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Exit with 1 if slower than this output of `bench --json`.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Time flashtune beside its peers, or time your own program.

    `flashtune bench -- python train.py` runs the program without and with the switch, in turn.
    """
    if command:
        from .bench_program import bench_program

        if sys.argv[-len(command) - 1 :] != ["--", *command]:
            raise UsageError(f"unexpected {command[0]!r}; put -- before a program, or --suite before a suite")
        if suites or quick or config or models or peers or plot or baseline or device != "0":
            raise UsageError("with a program, bench takes only --rounds and --json")
        return bench_program(command, rounds or _ROUNDS, as_json)
    if rounds or sys.argv[-1] == "--":
        raise UsageError("name the program to time, as in `flashtune bench -- python train.py`")

    from ..bench.baseline import compare, read_baseline
    from ..bench.plot import check_plottable, draw

    drawn = {"seed": _SEED if seed is None else seed, "count": count or _COUNT}
    groups = _cases(suites or [], config, models or [], quick, drawn)
    is_sweep = bool(suites) and _SWEEP in groups
    if not is_sweep and (seed is not None or count is not None):
        raise UsageError("--seed and --count are for the random problems; pass --suite sweep too")
    cases = [case for group in groups.values() for case in group]
    earlier = None if baseline is None else read_baseline(baseline, set(map(str, cases)))
    if plot is not None:
        check_plottable(plot)

    from ..hardware.survey import chosen_gpus, require_compiler

    indices = chosen_gpus(device, "bench measures on a GPU; `flashtune detect` says more.")
    if len(indices) > 1:
        raise UsageError("bench runs on one GPU at a time; pass one index to --device")
    require_compiler()

    import torch

    from ..bench.peers import present_peers
    from ..bench.rehearsal import jobs_of, rehearse
    from ..bench.report import bench_json
    from ..bench.run import FAULTS, OWN, CaseReport, run_case
    from ..hardware import nvml
    from ..hardware.cuda import uuid_of
    from ..measure.ceilings import measure_ceilings
    from ..runtime.dispatch import device_of

    present = present_peers(any(case.problem.topk for case in cases))
    chosen = list(present) if peers is None else [] if peers == "none" else peers.replace(",", " ").split()
    if absent := [name for name in chosen if name not in present]:
        raise UsageError(f"the peer {absent[0]!r} is not present; choose from {', '.join(present)}")
    where = torch.device("cuda", indices[0])
    torch.cuda.set_device(where)
    rivals = {peer: present[peer] for peer in chosen}
    jobs = jobs_of(rivals, cases)
    with progress("compiling and trying", len(jobs)) as advance:
        failures = rehearse(jobs, rivals, where, advance)
    ceilings, notes = measure_ceilings(where), set()
    reports: dict[str, list[CaseReport]] = {name: [] for name in groups}
    with progress("checking and timing", len(cases)) as advance:
        for name, group in groups.items():
            for case in group:
                reports[name].append(run_case(case, where, rivals, ceilings, failures.get(case)))
                notes.update(nvml.disturbances(uuid_of(where.index)))
                advance(str(case))
    for note in sorted(notes):
        warn(f"{note}, which may have spoilt the timings")
    if is_sweep:
        reports[_SWEEP].sort(key=lambda one: one.rank)
    report = bench_json(device_of(where), ceilings, reports, sorted(notes))
    if is_sweep:
        report[_SWEEP] = drawn
    if earlier is not None:
        if earlier.device != report["device"]:
            warn(f"the baseline was measured on {earlier.device}, not on {report['device']}")
        report["baseline"] = compare(earlier, report)
    (print_json if as_json else _show)(report)
    if plot is not None:
        draw(report, plot)
    if slower := [change["case"] for change in report.get("baseline", ()) if change["slower"]]:
        raise FlashtuneError(f"slower than {baseline}, beyond the noise: {'; '.join(slower)}")
    if any(case["results"][name]["status"] in FAULTS for case in report["cases"] for name in OWN):
        raise FlashtuneError("flashtune failed or broke the accuracy rule on a case; please report this")


def _cases(
    suites: list[str], config: Path | None, models: list[str], quick: bool, drawn: dict[str, int]
) -> "dict[str, list[Case]]":
    from ..bench.suites import SUITES, Case
    from ..bench.sweep import sweep

    names = [name for suite in suites for name in suite.lower().replace(",", " ").split()]
    if unknown := [name for name in names if name not in (*SUITES, _SWEEP)]:
        raise UsageError(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}, {_SWEEP}")
    if names and (config or models or quick):
        raise UsageError("--suite, --config, --model and --quick each say what to run; pass only one")
    if names:
        return {name: sweep(**drawn) if name == _SWEEP else SUITES[name] for name in names}
    groups: dict[str, list[Case]] = {}
    for problem, name in chosen_workloads(config, models, quick).problems.items():
        groups.setdefault(name, []).append(Case(problem))
    return groups


def _show_sweep(cases: list[dict[str, Any]], seed: int, count: int) -> None:
    """One row for each problem, since a table for each would run to thousands of lines."""
    say(f"\nsweep: {counted(count, 'problem')} of seed {seed}, the worst first", "bold")
    rows = []
    for case in cases:
        tuned, peer = case["results"]["tuned"], case["fastest_peer"]
        times = figure(tuned["time_us"], 1), figure(peer and case["results"][peer]["time_us"], 1)
        outcome = figure(case["speedup"], 2, "×"), *times, peer or "none"
        rows.append((*outcome, case["title"], case["case"], case["ran"].partition(" ")[0]))
    print_table(("speed-up", "µs", "peer's µs", "fastest peer", "number", "problem", "kernel"), rows)
    for case in cases:
        for name, result in case["results"].items():
            if result["status"] in ("wrong", "failed") or (name == "tuned" and result["status"] != "ok"):
                say(f"{case['title']}: {name} {result['status'].upper()} ({result['reason']})", "red")


def _show(report: dict[str, Any]) -> None:
    read, matmul = report["ceilings"]["read_gbs"], report["ceilings"]["matmul_tflops"]
    say(f"{report['device']}; measured ceilings: {matmul:,.0f} TFLOP/s, {read:,.0f} GB/s", "bold")
    swept = [case for case in report["cases"] if _SWEEP in report and case["workload"] == _SWEEP]
    for case in (case for case in report["cases"] if case not in swept):
        say(f"\n{case['workload']}: {case['case']} ({case['bound']}-bound)", "bold")
        rows = [
            (
                name,
                figure(result["time_us"], 1),
                figure(result["tflops"], 0 if result["tflops"] >= 10 else 1),
                figure(result["gbs"]),
                figure(100 * result["share_of_ceiling"], 0, "%"),
                size(result["peak_bytes"]),
                figure(result["speedup"], 2, "×"),
            )
            for name, result in case["results"].items()
            if result["status"] == "ok"
        ]
        print_table(("", "µs", "TFLOP/s", "GB/s", "of ceiling", "peak memory", "speed-up"), rows)
        for status, label in (("unsupported", "cannot run"), ("wrong", "WRONG"), ("failed", "FAILED")):
            if left := [f"{name} ({r['reason']})" for name, r in case["results"].items() if r["status"] == status]:
                say(f"{label}: {', '.join(left)}", "dim" if status == "unsupported" else "red")
        if case["ran"]:
            say(f"tuned is {case['ran']}" + ("" if case["profile"] else " (the default: no profile fits)"), "dim")
    if swept:
        _show_sweep(swept, **report[_SWEEP])
    say("\nSpeed-up of tuned flashtune", "bold")
    summary = [
        (group, name, figure(found["geometric_mean"], 3, "×"), figure(found["worst"], 3, "×"), found["cases"])
        for group, rivals in report["speedups"].items()
        for name, found in rivals.items()
    ]
    print_table(("workload", "over", "geometric mean", "worst", "cases"), summary)
    if "baseline" in report:
        say("\nAgainst the baseline", "bold")
        times = "before_us", "now_us", "allowed_us"
        changes = [(c["case"], *(figure(c[t], 1) for t in times), "SLOWER" * c["slower"]) for c in report["baseline"]]
        print_table(("case", "before µs", "now µs", "allowed µs", ""), changes)

"""flashtune bench"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import FlashtuneError, UsageError
from .options import Config, Json, Models, Quick, chosen_workloads
from .output import figure, print_json, print_table, progress, say, size, warn

if TYPE_CHECKING:
    from ..bench.suites import Case

_SUITES = (
    "forward, backward, deterministic, dims, older, fp32, features, custom, bias, models, peaks, decode, caches, "
    "serving, mla and fp8"
)


def bench(
    suites: Annotated[
        list[str] | None,
        typer.Option("--suite", metavar="NAME", help=f"One or more of {_SUITES}."),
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
    """Time flashtune, tuned and untuned, beside the peers present."""
    from ..bench.baseline import compare, read_baseline
    from ..bench.plot import check_plottable, draw

    groups = _cases(suites or [], config, models or [], quick)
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
    from ..bench.rehearsal import rehearsed
    from ..bench.report import bench_json
    from ..bench.run import OWN, CaseReport, run_case
    from ..hardware import nvml
    from ..hardware.cuda import uuid_of
    from ..measure.ceilings import measure_ceilings
    from ..runtime.dispatch import device_of

    present = present_peers()
    chosen = list(present) if peers is None else [] if peers == "none" else peers.replace(",", " ").split()
    if absent := [name for name in chosen if name not in present]:
        raise UsageError(f"the peer {absent[0]!r} is not present; choose from {', '.join(present)}")
    where = torch.device("cuda", indices[0])
    torch.cuda.set_device(where)
    rivals = rehearsed({peer: present[peer] for peer in chosen}, cases, where)
    ceilings, notes = measure_ceilings(where), set()
    reports: dict[str, list[CaseReport]] = {name: [] for name in groups}
    with progress("checking and timing", len(cases)) as advance:
        for name, group in groups.items():
            for case in group:
                reports[name].append(run_case(case, where, rivals, ceilings))
                notes.update(nvml.disturbances(uuid_of(where.index)))
                advance(str(case))
    for note in sorted(notes):
        warn(f"{note}, which may have spoilt the timings")
    report = bench_json(device_of(where), ceilings, reports, sorted(notes))
    if earlier is not None:
        if earlier.device != report["device"]:
            warn(f"the baseline was measured on {earlier.device}, not on {report['device']}")
        report["baseline"] = compare(earlier, report)
    (print_json if as_json else _show)(report)
    if plot is not None:
        draw(report, plot)
    if slower := [change["case"] for change in report.get("baseline", ()) if change["slower"]]:
        raise FlashtuneError(f"slower than {baseline}, beyond the noise: {'; '.join(slower)}")
    if any(case["results"][name]["status"] == "wrong" for case in report["cases"] for name in OWN):
        raise FlashtuneError("flashtune's results broke the accuracy rule on a case; please report this")


def _cases(suites: list[str], config: Path | None, models: list[str], quick: bool) -> "dict[str, list[Case]]":
    from ..bench.suites import SUITES, Case

    names = [name for suite in suites for name in suite.lower().replace(",", " ").split()]
    if unknown := [name for name in names if name not in SUITES]:
        raise UsageError(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if names and (config or models or quick):
        raise UsageError("--suite, --config, --model and --quick each say what to run; pass only one")
    if names:
        return {name: SUITES[name] for name in names}
    groups: dict[str, list[Case]] = {}
    for problem, name in chosen_workloads(config, models, quick).problems.items():
        groups.setdefault(name, []).append(Case(problem))
    return groups


def _show(report: dict[str, Any]) -> None:
    read, matmul = report["ceilings"]["read_gbs"], report["ceilings"]["matmul_tflops"]
    say(f"{report['device']}; measured ceilings: {matmul:,.0f} TFLOP/s, {read:,.0f} GB/s", "bold")
    for case in report["cases"]:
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
        for status, label in (("unsupported", "cannot run"), ("wrong", "WRONG")):
            if left := [f"{name} ({r['reason']})" for name, r in case["results"].items() if r["status"] == status]:
                say(f"{label}: {', '.join(left)}", "dim" if status == "unsupported" else "red")
        if case["ran"]:
            say(f"tuned is {case['ran']}" + ("" if case["profile"] else " (the default: no profile fits)"), "dim")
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

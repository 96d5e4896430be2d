"""A trace's report in words and cells, for the terminal and for the page alike."""

from typing import Any

Report = dict[str, Any]

HEADERS = ("#", "shape", "kernel", "calls", "GPU ms", "of all", "of roofline", "bound")
_MOST_SITES = 3


def duration(microseconds: float) -> str:
    if microseconds >= 1e6:
        return f"{microseconds / 1e6:,.1f} s"
    return f"{microseconds / 1e3:.3g} ms" if 1e3 <= microseconds < 999e3 else f"{microseconds:,.0f} µs"


def size(count: float) -> str:
    unit, bytes_ = next((one for one in (("GB", 1e9), ("MB", 1e6)) if count >= one[1]), ("kB", 1e3))
    return f"{count / bytes_:,.1f} {unit}"


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _sites(sites: list[str]) -> str:
    return ", ".join(sites[:_MOST_SITES]) + f" and {len(sites) - _MOST_SITES} more" * (len(sites) > _MOST_SITES)


def headline(report: Report) -> str:
    if not report["shapes"]:
        functions = "flashtune, SDPA, varlen_attn, flex_attention or flash-attn"
        return f"flashtune trace saw no call to {functions}, and no attention that is written out."
    cards = ", ".join(dict.fromkeys(shape["device"] for shape in report["shapes"]))
    if not report["attention_us"]:
        return f"Attention calls on {cards}"
    whole = report["program_gpu_us"]
    share = f", {report['attention_us'] / whole:.0%} of the program's {duration(whole)} of GPU time" if whole else ""
    return f"Attention took {duration(report['attention_us'])} on {cards}{share}"


def cells(number: int, shape: dict[str, Any]) -> tuple[str, ...]:
    case = shape["case"] + " (or shorter)" * shape["lengths_rounded_up"]
    time = "" if shape["gpu_time_us"] is None else f"{shape['gpu_time_us'] / 1e3:,.2f}"
    shares = _percent(shape["share_of_gpu_time"]), _percent(shape["share_of_roofline"])
    return str(number), case, shape["kernel"], f"{shape['calls']:,}", time, *shares, shape["bound"] or ""


def _written_notes(shape: dict[str, Any]) -> list[str]:
    written, fused_us = shape["written"], shape["written"]["fused_gpu_time_us"]
    cost = f"its scores take {size(written['scores_bytes'])}"
    if fused_us:
        cost += f", and a call {size(written['peak_bytes'])} at its peak"
        cost += f"; fused, it would take {duration(fused_us)} and {size(written['fused_peak_bytes'])}"
    where = f" at {_sites(written['lines'])}" if written["lines"] != shape["call_sites"] else ""
    is_slower = fused_us and fused_us >= shape["gpu_time_us"]
    return [cost, f"written out{where}. {'SDPA is no faster here.' if is_slower else written['replacement']}"]


def notes(shape: dict[str, Any]) -> list[str]:
    found = [f"at {_sites(shape['call_sites'])}"] if shape["call_sites"] else []
    found += [f"not {name}: {reason}" for name, reason in shape["passed_over"].items()]
    if (repeated := shape["repeated_reads"] or 0) >= 0.01:
        found.append(f"its sequences share pages: reading each page once saves {repeated:.0%} of the cache's reads")
    found += _written_notes(shape) if shape["written"] else []
    return found + [f"tuned entry: {shape['tuned']}"] * (shape["via"] == "flashtune" and bool(shape["tuned"]))


def advice_detail(advice: dict[str, Any], steps: int) -> str:
    where = f"At {_sites(advice['call_sites'])}." if advice["call_sites"] else ""
    if (saves := advice["saves_us"]) is None:
        return where
    each = f", or {duration(saves / steps)} a step" if steps else ""
    return f"Saves {duration(saves)}{each} ({'measured' if advice['measured'] else 'estimated'}). {where}".strip()


def without_advice(report: Report) -> str:
    if report["all_measured"]:
        return "Nothing that flashtune knows of would save even 1% of this program's GPU time."
    cause = "some changes could not be measured" if report["attention_us"] else "no call was timed on a GPU"
    return f"No advice, but {cause}."

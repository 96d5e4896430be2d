"""The parts of `.ci/gpu`, what it leaves out, and the order that lets its workers finish together."""

import re
from typing import NamedTuple


class Part(NamedTuple):
    tests: str  # a regular expression for their ids
    sources: tuple[str, ...]  # a change to one of these calls for a new run


def _kernels(*families):
    """Every family leaves some launches to the portable one."""
    folders = "flashtune/compiler", *(f"kernels/{name}" for name in ("common", "portable", *families))
    return "kernels/*.py", *(f"{folder}/**/*.py" for folder in folders)


_QUICK = r"""test_end_to_end\.py test_the_readmes_first_command test_paged_generation
    (test_a_training_step_replays_in_a_graph|test_threads_on_side_streams|test_a_call_never_synchronises)\[hopper]"""
# A test belongs to the first part that matches it, but one that is marked `alone` belongs to `alone`.
PARTS = {
    "quick": Part("|".join(_QUICK.split()), ("flashtune/**/*.py", "kernels/**/*.py", "profiles/*.json")),
    "sanitizer": Part("test_memcheck", _kernels("*")),
    "configs": Part("test_every_config|test_the_bundled_choices", (*_kernels("*"), "profiles/*.json")),
    "ampere": Part(r"test_emulation\.py|[\[-](a100|rtx4090)[]-]", _kernels("ampere")),
    "portable": Part(r"test_derivative_kernels\.py|test_topk\.py::(?!test_the_hopper)|[\[-]portable[]-]", _kernels()),
    "hopper": Part("", _kernels("hopper")),
    "alone": Part("", _kernels("*")),
}

# These files ask nothing of a GPU, but for their tests that are marked `gpu`.
_HOST_FILES = """
    bench cache_key ci cli cost emulation families hf_architectures hf_masks launcher lookup migration models
    peers ptx run sass sweep tables tuner workloads
"""
# Tests that compile many kernels one after another, or that start processes. The longest come first.
_LONG = """
    test_memcheck test_every_config deadlocks test_on_a_gpu.py test_examples.py fresh_process
    test_trace.py
""".split()


def is_host_only(item):
    on_the_cpu_path = hasattr(item, "callspec") and item.callspec.params.get("device") == "cpu"
    in_host_file = item.path.stem.removeprefix("test_") in _HOST_FILES.split()
    return (
        on_the_cpu_path or item.get_closest_marker("compiles") or (in_host_file and not item.get_closest_marker("gpu"))
    )


def part_of(test_id):
    return next(name for name, part in PARTS.items() if re.search(part.tests, test_id))


def long_tests_first(items, workers):
    """Work stealing gives each worker an equal run of the tests to begin with. Each run gets a share of every part, in
    the parts' order, so that those end one after another. Each share gets long tests at its head.

    The others stay in order, since neighbours share compiled kernels.
    """
    parts, runs, count = {name: [] for name in PARTS}, [[] for _ in range(workers)], 0
    for item in items:
        parts[part_of(item.nodeid)].append(item)
    for tests in parts.values():
        count += len(tests)
        long = list(dict.fromkeys(item for name in _LONG for item in tests if name in item.nodeid))
        rest = (item for item in tests if item not in long)
        places = [(depth, n) for n, run in enumerate(runs) for depth in range((count + n) // workers - len(run))]
        heads = dict(zip(sorted(places), long, strict=False))
        for depth, n in places:
            runs[n].append(heads.get((depth, n)) or next(rest))
    return [item for run in runs for item in run]

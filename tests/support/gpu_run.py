"""What `.ci/gpu` leaves out, and the order that lets its workers finish together."""

# These files ask nothing of a GPU, but for their tests that are marked `gpu`.
_HOST_FILES = """
    bench cache_key ci cli cost emulation families hf_architectures hf_masks launcher lookup migration models
    peers ptx run sass tuner workloads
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


def long_tests_first(items, workers):
    """Work stealing gives each worker an equal run of the tests to begin with. Each run gets long ones at its head.

    The others stay in order, since neighbours share compiled kernels.
    """
    long = list(dict.fromkeys(item for name in _LONG for item in items if name in item.nodeid))
    rest, ordered = [item for item in items if item not in long], []
    for worker in range(workers):
        head = long[worker::workers]
        room = max((len(items) - len(ordered)) // (workers - worker) - len(head), 0)
        ordered, rest = ordered + head + rest[:room], rest[room:]
    return ordered + rest

"""A pytest plugin that keeps the tests of some parts, and records each part as soon as its last test has passed.

All parts share one pytest session, so that no core waits for the end of a part.
"""

import json
import os
import time
from collections import Counter

import pytest
from gpu_record import read_record, source_hash, write_record
from gpu_run import part_of

# The parts to run. Each has its entry for the record, or None if this run is not to be recorded.
ENTRIES = json.loads(os.environ["FLASHTUNE_TEST_PARTS"])


def _part(test_id: str) -> str:
    return "alone" if "alone" in ENTRIES else part_of(test_id)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    config.hook.pytest_deselected(items=[item for item in items if _part(item.nodeid) not in ENTRIES])
    items[:] = [item for item in items if _part(item.nodeid) in ENTRIES]


def pytest_configure(config: pytest.Config) -> None:
    if all(ENTRIES.values()) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder())


class Recorder:
    """It lives in the main process, which hears of every worker's tests."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.totals: Counter[str] = Counter()
        self.counts = {part: Counter[str]() for part in ENTRIES}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.pytest_xdist_node_collection_finished([item.nodeid for item in session.items])

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.totals = Counter(map(_part, ids))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """A file that does not load may hold tests of any part."""
        for counts in self.counts.values():
            counts["failed"] += report.failed

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        part = _part(report.nodeid)
        counts, entry = self.counts[part], ENTRIES[part]
        counts["ended"] += report.when == "teardown"
        counts[report.outcome] += report.when == "call" or not report.passed
        if report.failed and (record := read_record()).pop(part, {}).get("sources") == entry["sources"]:
            write_record(record)
        if counts["ended"] == self.totals[part] and counts["passed"] and not counts["failed"]:
            if source_hash(part) != entry["sources"]:
                print(f"\nNot recorded: the sources of {part} changed during the run.", flush=True)
                return
            seconds = round(time.monotonic() - self.began)
            write_record(read_record() | {part: entry | {"passed": counts["passed"], "skipped": counts["skipped"]}})
            print(f"\nRecorded {part}, after {seconds} s.", flush=True)

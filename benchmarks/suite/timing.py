"""Times one group with pytest-benchmark, as one test case for each entry.

An entry is prepared, its fastest variant found, its answer judged, and only then timed. The closest
contenders of a workload then take turns, because a shared host's speed drifts within seconds.
"""

import math
import time
import timeit
from collections import defaultdict
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest

from benchmarks.suite.inputs import Inputs
from benchmarks.suite.machine import roofline
from benchmarks.suite.workload import Call, Entry, Record, UnsupportedError, Workload, trial

_ROUNDS, _FEW_ROUNDS, _SLOW_SECONDS = 7, 3, 0.3
_TURNS, _TURN_ROUNDS, _CLOSEST_PEERS = 3, 5, 2
_calls: dict[str, dict[str, Call]] = defaultdict(dict)
_records: dict[str, dict[str, Record]] = defaultdict(dict)
_absent: dict[str, dict[str, str]] = defaultdict(dict)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    cases = [
        pytest.param(
            workload,
            entry,
            id=f"{workload.name}: {entry.name if entry else 'in turns'}",
            marks=[pytest.mark.ours] if entry and entry.role == "ours" else [],
        )
        for workload in _workloads(metafunc.config)
        for entry in (*workload.entries, None)
    ]
    metafunc.parametrize(("workload", "entry"), cases)


def summaries(config: pytest.Config) -> list[dict[str, Any]]:
    return [_summary(workload) for workload in _workloads(config)]


def test_speed(request: pytest.FixtureRequest, workload: Workload, entry: Entry | None) -> None:
    run = request.config.getoption("run")
    if entry is None:
        _take_turns(run, workload)
    else:
        _time(request.getfixturevalue("benchmark"), run, workload, entry)


def _take_turns(run: dict[str, Any], workload: Workload) -> None:
    records, calls = _records[workload.name], _calls.pop(workload.name, {})
    peers = [name for name in calls if records[name]["role"] == "peer"]
    closest = sorted(peers, key=lambda name: records[name]["seconds"])[:_CLOSEST_PEERS]
    entries = [
        entry
        for entry in workload.entries
        if entry.name in calls and (entry.role == "ours" or entry.name in closest)
    ]
    for entry in entries * (0 if run["inputs"]["quick"] else _TURNS):
        _wait_for_idle_threads()
        times: list[float] = []
        while sum(times) < _TURN_ROUNDS * workload.round_seconds:
            times.append(timeit.timeit(calls[entry.name], number=1))
        seconds = min(records[entry.name]["seconds"], min(times) / entry.rows)
        records[entry.name] |= _speed(run, entry, seconds)


def _speed(run: dict[str, Any], entry: Entry, seconds: float) -> Record:
    scratch = Path(run["inputs"]["scratch"])
    shares = roofline(run["machine"], scratch, entry.cost, seconds) if entry.cost else {}
    return {"seconds": seconds, **shares}


def _time(benchmark: Any, run: dict[str, Any], workload: Workload, entry: Entry) -> None:
    benchmark.group, benchmark.params = workload.name, None
    _absent[workload.name][entry.name] = "FAILED"  # Stands unless the entry gets a record.
    try:
        if missing := [name for name in entry.needs if not find_spec(name)]:
            raise UnsupportedError(f"{', '.join(missing)} not installed")
        variants = entry.prepare()
    except UnsupportedError as reason:
        _absent[workload.name][entry.name] = str(reason)
        pytest.skip(str(reason))
    _wait_for_idle_threads()

    judge = entry.judge or (lambda answer: None)
    if entry.once:
        [(setting, call)] = variants.items()
        facts = judge(benchmark.pedantic(call))
    else:
        trials = {setting: trial(call) for setting, call in variants.items()}
        setting = min(trials, key=lambda setting: trials[setting].seconds)
        facts = judge(trials[setting].answer)
        few = run["inputs"]["quick"] or trials[setting].seconds > _SLOW_SECONDS
        _calls[workload.name][entry.name] = variants[setting]
        benchmark.pedantic(
            variants[setting],
            rounds=_FEW_ROUNDS if few else _ROUNDS,
            iterations=math.ceil(workload.round_seconds / trials[setting].seconds),
        )
    record = {"role": entry.role, "setting": setting, "rows": entry.rows}
    record |= _speed(run, entry, benchmark.stats.stats.min / entry.rows)
    _records[workload.name][entry.name] = record | (facts or {})


@cache
def _workloads(config: pytest.Config) -> list[Workload]:
    run = config.getoption("run")
    module = import_module(f"benchmarks.groups.{run['group']}")
    return list(module.workloads(Inputs(**run["inputs"])))


def _wait_for_idle_threads() -> None:
    """Worker threads spin for a while after a job, and would slow the next library."""
    for _ in range(100):
        start = time.process_time()
        time.sleep(0.02)
        if time.process_time() - start < 0.002:
            return


def _summary(workload: Workload) -> dict[str, Any]:
    records, absent = _records[workload.name], _absent[workload.name]
    return {
        "name": workload.name,
        "headline": workload.headline,
        "entries": records,
        "absent": {
            entry.name: absent.get(entry.name, "deselected")
            for entry in workload.entries
            if entry.name not in records
        },
        "figures": [figure(records) for figure in workload.figures],
    }

"""How a run reaches pytest, and how its results get back."""

import json
from typing import Any

import pytest

from benchmarks.suite.timing import summaries


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--run", type=json.loads, help="the group, inputs and machine, as JSON")


def pytest_benchmark_update_json(config: pytest.Config, output_json: dict[str, Any]) -> None:
    """pytest-benchmark keeps the raw rounds; the report reads what is added under "run"."""
    output_json["run"] = config.getoption("run") | {"workloads": summaries(config)}

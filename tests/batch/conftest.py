import json
from types import SimpleNamespace

import numpy as np
import pytest
from jobs import small_model

from vaeber.cli import main


@pytest.fixture(autouse=True)
def _in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_blocks(monkeypatch):
    """Jobs of a few dozen rows then have several parts."""
    monkeypatch.setattr("vaeber.estimate.bound._BLOCK_ROWS", 8)


@pytest.fixture
def model():
    """Also saved as m.safetensors."""
    model = small_model()
    model.save("m.safetensors")
    return model


@pytest.fixture
def x():
    """Also saved as x.npy."""
    rows = np.random.default_rng(0).normal(size=(50, 3))
    np.save("x.npy", rows)
    return rows


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process, and asserts its exit status."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    def run(line, status=0):
        try:
            got = main(line.split())
        except SystemExit as stop:
            got = stop.code
        out, err = capsys.readouterr()
        assert got == status, err
        if status:
            assert err.count("\n") == 1 + err.count("vaeber: warning:"), err
        data = json.loads(out, parse_constant=refuse) if "--json" in line and out else None
        return SimpleNamespace(out=out, err=err, json=data)

    return run

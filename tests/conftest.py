import os

import pytest

from vaeber import backends

# pytest's workers inherit these. Idle threads that spin would take the other worker's core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

try:
    INSTRUCTION_SETS = backends.select("native").describe()["instruction_sets"]
except ImportError:
    INSTRUCTION_SETS = []


def pytest_collection_modifyitems(items):
    if not INSTRUCTION_SETS:
        for item in items:
            if item.get_closest_marker("native"):
                item.add_marker(pytest.mark.skip(reason="the native extension was not built"))


@pytest.fixture(params=[pytest.param("native", marks=pytest.mark.native), "python"])
def backend(request):
    return request.param


@pytest.fixture(params=INSTRUCTION_SETS)
def native(request, monkeypatch):
    """Each instruction set of this CPU in turn, installed as the native backend."""
    from vaeber.backends.native import NativeBackend

    forced, load = NativeBackend(request.param), backends._load
    monkeypatch.setattr(backends, "_load", lambda name: load(name) if name == "python" else forced)
    return forced

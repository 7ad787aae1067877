import pytest

from vaeber import backends


def _has_native():
    try:
        backends.select("native")
    except ImportError:
        return False
    return True


def pytest_collection_modifyitems(items):
    if not _has_native():
        for item in items:
            if item.get_closest_marker("native"):
                item.add_marker(pytest.mark.skip(reason="the native extension was not built"))


@pytest.fixture(params=[pytest.param("native", marks=pytest.mark.native), "python"])
def backend(request):
    return request.param

import pytest

from fastpe.nn import _converted


@pytest.fixture
def any_size(monkeypatch):
    """A converted module gives even a small x to the kernel, outside training too."""
    monkeypatch.setattr(_converted, "LEAST_BYTES", {True: 0, False: 0})

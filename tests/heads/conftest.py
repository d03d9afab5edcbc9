import pytest

from trainers.heads import checks, partial_fc


@pytest.fixture(params=["host", "device"])
def either_path(request, monkeypatch):
    """Run a test also as on a GPU, where the head pads and masks, as it can't read values."""
    if request.param == "device":
        monkeypatch.setattr(checks, "on_host", lambda tensor: False)


@pytest.fixture(params=["host", "device", "c"])
def any_path(request, monkeypatch):
    """As `either_path`, and also on the C backend."""
    if request.param == "device":
        monkeypatch.setattr(checks, "on_host", lambda tensor: False)
    elif request.param == "c":
        monkeypatch.setattr(partial_fc, "choose_backend", lambda *shape: "c")

import pytest

from trainers.partial_fc import hardware


@pytest.fixture(params=["host", "device"])
def either_path(request, monkeypatch):
    """Run a test also as on a GPU, where the head pads and masks, as it can't read values."""
    if request.param == "device":
        monkeypatch.setattr(hardware, "on_host", lambda tensor: False)

import pytest

from mgjax._jax import blocks
from mgjax._models.functions import backups, model, traced


@pytest.fixture
def in_blocks(monkeypatch):
    """Every model counts as large and takes several blocks, and storing one fails."""
    monkeypatch.setattr(model, "SMALL_MODEL", 0)
    monkeypatch.setattr(backups, "MANY_TARGETS", 4)  # so that some models keep their totals, and some do not
    for module in blocks, backups, traced:
        monkeypatch.setattr(module, "BLOCK", 64)
    monkeypatch.setattr(model, "all_rows", lambda *_: pytest.fail("The model was stored."))


@pytest.fixture(params=["stored", "blocks"])
def storage(request):
    if request.param == "blocks":
        request.getfixturevalue("in_blocks")
    return request.param

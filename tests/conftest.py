import jax
import pytest


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["float32", "float64"])
def mode(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param

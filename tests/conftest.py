import jax
import pytest

from mgjax._jax import platforms
from mgjax._jax.pytree import replaced


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["float32", "float64"])
def mode(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture(params=["host", "compiled"])
def form(request):
    """Makes a solver run in each form: as a plain call, and under `jit` with the model's graph concrete."""

    def compiled(solve):
        return lambda model, *others, **options: jax.jit(
            lambda rewards: solve(replaced(model, rewards=rewards), *others, **options)
        )(model.rewards)

    return compiled if request.param == "compiled" else lambda solve: solve


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Most tests take less time than optimising their code would. The others ask for `optimised`."""
    jax.config.update("jax_disable_most_optimizations", "optimised" not in request.fixturenames)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def optimised():
    """Compile as users do."""


@pytest.fixture
def parallel_form(monkeypatch):
    """Returns a switch to the form that a GPU runs."""

    def switch():
        monkeypatch.setattr(platforms, "SERIAL", "tpu")
        jax.clear_caches()

    yield switch
    jax.clear_caches()


@pytest.fixture
def key():
    return jax.random.key(0)

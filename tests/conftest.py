import gc
import os
from pathlib import Path

import jax
import pytest

from mgjax._jax import platforms
from mgjax._jax.pytree import replaced

# Each worker has one core, which BLAS's idle threads would take from it.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tracing makes many objects that live long, and looking through them again and again is slow.
gc.set_threshold(50_000, 20, 100)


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


_optimising = [True]


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Most tests take less time than optimising their code would. The others ask for `optimised`."""
    wanted = "optimised" in request.fixturenames
    if wanted and not _optimising[0]:
        jax.clear_caches()  # JAX would hand back programs that were compiled without optimisation.
    _optimising[0] = wanted
    jax.config.update("jax_disable_most_optimizations", not wanted)


@pytest.fixture
def optimised():
    """Compile as users do. Ask for this wherever rounding or fusion matters."""


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the slow tests in tests/thorough.txt")


def pytest_collection_modifyitems(config, items):
    listed = set((Path(__file__).parent / "thorough.txt").read_text(encoding="utf-8").splitlines())
    slow = [item for item in items if {item.nodeid, item.nodeid.split("[")[0]} & listed]
    if not config.getoption("thorough"):
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]
    # Optimised tests go first and the parallel form's last, so that caches are seldom cleared.
    items.sort(key=lambda item: ("optimised" not in item.fixturenames, "parallel_form" in item.fixturenames))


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

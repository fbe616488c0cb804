import functools
import importlib.util
import os

import pytest
from hypothesis import HealthCheck, settings

import fused_xent
from support import ENGINES, use_engine

# Triton reads this when it is imported, which any test of torch may do.
if not (importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available()):
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail the run if anything is skipped")
    parser.addoption("--interpret-all", action="store_true", help="also the slow Triton tests")


def pytest_sessionfinish(session):
    config = session.config
    if not config.getoption("--no-skips") or hasattr(config, "workerinput"):
        return
    if config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(params=ENGINES)
def backend(request):
    """The name of each backend in turn; "cpp" once for each instruction set of this CPU."""
    with use_engine(request.param) as name:
        yield name


@pytest.fixture
def xent(backend):
    return functools.partial(fused_xent.fused_softmax_xent, backend=backend)


@pytest.fixture(autouse=True)
def _restore_threads():
    before = fused_xent.get_num_threads()
    yield
    fused_xent.set_num_threads(before)

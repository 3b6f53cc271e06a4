import os
import signal

from groklab.sweeps.worker import ONE_CORE

# Tests run side by side, and those that train in this process must match the workers.
os.environ.update(ONE_CORE)

import pytest
from hypothesis import settings

from groklab.grids.resolving import REGISTRIES
from groklab.networks.registry import MEASURES

# A shell starts background jobs with Ctrl-C ignored, and commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def own_program_cache(tmp_path_factory):
    """Test processes that run side by side share it."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(shared / "programs")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def without_plugins():
    yield
    for registry in (*REGISTRIES.values(), MEASURES):
        registry.forget_plugins()

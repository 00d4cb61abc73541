"""A pytest plugin that `./run test` loads. It chooses how many workers run the tests, and in which order."""

import os
from pathlib import Path

import psutil
import pytest

BYTES_PER_WORKER = 3 << 30  # with the notebook kernel, browser or other process that a test may start
MAX_WORKERS = 12  # a file runs on one worker, so more would only wait for the slowest file
# These files take the longest. They start first, so that no worker is left alone with one of them at the end.
SLOWEST = ("test_triton_without_gpu.py", "test_pipeline.py", "test_lab.py", "test_docs.py", "test_wheel.py", ".ipynb")


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers(config):
    """Return a worker for each core, as far as memory allows; or 0, for no workers, if one would be enough."""
    count = yield
    if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return count
    if config.getoption("capture") == "no":  # with -s, a worker's output would not be shown
        return 0
    count = min(count, psutil.virtual_memory().available // BYTES_PER_WORKER, MAX_WORKERS)
    named = {Path(argument.partition("::")[0]) for argument in config.args}
    if all(path.is_file() for path in named):
        count = min(count, len(named))
    return count if count > 1 else 0


def pytest_xdist_setupnodes(config):
    """Give each worker one thread. More threads than cores would only make PyTorch spin."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    config.option.loadscopereorder = False  # or xdist would start with the files that have the most tests


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: not item.path.name.endswith(SLOWEST))

import os
import shutil
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_configure():
    # Model mirrors recommend a timeout of years. The hub's HTTP client passes it to epoll, which
    # raises OverflowError above 2**31 ms.
    if float(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > 300:
        os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared():
    """Recordings and study files that are kept beside the checkout."""
    if not SHARED.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {SHARED}")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def node_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AVSWEEP_CACHE", str(tmp_path_factory.mktemp("node")))
        yield


@pytest.fixture(scope="session")
def synthetic_cache(tmp_path_factory):
    """A cache directory for `build_data_index`, so that the synthetic corpus is written once."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def program():
    def find_program(name):
        path = shutil.which(name)
        if path is None:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {name}")
        return path

    return find_program

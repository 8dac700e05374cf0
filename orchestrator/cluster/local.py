"""Starts a private Ray instance on loopback, which makes no external connection."""

import logging
import os
import secrets
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from ...search_spaces.errors import BadInput
from ...trainables.common.allocator import ALLOCATOR_ENVIRONMENT
from ...trainables.common.logs import logger
from ..errors import Halted
from .code_upload import copy_code
from .process_reaper import reap_processes_on_exit
from .ray_compat import shut_down_ray, skip_head_services

# For the driver and all Ray processes. Ray reads some of these at import.
RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "grpc_proxy": "",  # otherwise gRPC sends Ray's traffic to `http_proxy`
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output ignores verbose=0
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # it copies each `print` to a file without a size limit
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a trial's last result has no epoch score
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # Tune's snapshots are never restored
    **ALLOCATOR_ENVIRONMENT,
}

OBJECT_STORE_BYTES = 2**29
_LOCK_FILE = "avsweep.lock"
_MAX_PARENT_LENGTH = 20  # Ray creates Unix sockets there, whose paths must be short

_LOOPBACK_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # listen on 127.0.0.1 only
AUTH_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",  # otherwise other users of this machine could run code on it
    "RAY_AUTH_TOKEN": secrets.token_hex(),  # one per process, since Ray reads it only once
}
_START_ATTEMPTS = 3


@contextmanager
def set_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set the environment variables in `values`, and restore them on exit."""
    previous_values = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Yield a temporary directory, after removing those that killed runs left behind."""
    parent = tempfile.gettempdir()
    parent = "/tmp" if len(parent) > _MAX_PARENT_LENGTH else parent
    for marker in Path(parent).glob(f"av*/{_LOCK_FILE}.held"):
        with suppress(OSError):  # it is in use, or another run is removing it
            if marker.stat().st_uid == os.getuid():
                with FileLock(marker.with_name(_LOCK_FILE), timeout=0):
                    shutil.rmtree(marker.parent)
    with (
        tempfile.TemporaryDirectory(prefix="av", dir=parent, ignore_cleanup_errors=True) as name,
        FileLock(Path(name, _LOCK_FILE)),
    ):
        Path(name, f"{_LOCK_FILE}.held").touch()
        yield Path(name)


@contextmanager
def start_local_cluster(cpus: int, gpus: int) -> Iterator[Path]:
    """Start a private Ray instance, and yield a scratch directory with the same lifetime."""
    with (
        create_scratch_directory() as scratch,
        set_environment(RAY_ENVIRONMENT | AUTH_ENVIRONMENT | _LOOPBACK_ENVIRONMENT),
    ):
        copy_code(scratch / "code")
        with start_head_node(scratch, cpus, gpus):
            yield scratch


@contextmanager
def start_head_node(scratch: Path, cpus: int, gpus: int, **options: Any) -> Iterator[None]:
    """Start a head node that ends with this process, and imports from `scratch / "code"`."""
    # Pass all of sys.path, since a different HOME hides the user's site-packages.
    path = os.pathsep.join([str(scratch / "code"), *filter(None, sys.path)])
    with (
        reap_processes_on_exit() as reaper_environment,
        open_ray_session(
            {"HOME": _create_isolated_home(scratch), "PYTHONPATH": path, **reaper_environment},
            address="local",
            num_cpus=cpus,
            num_gpus=gpus,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            _temp_dir=str(scratch),
            **options,
        ),
    ):
        yield


@contextmanager
def open_ray_session(startup_environment: dict[str, str], **options: Any) -> Iterator[None]:
    """Call `ray.init(**options)` with `startup_environment` set, and shut Ray down on exit."""
    import ray

    if ray.is_initialized():
        raise BadInput("Ray is already initialized in this process; call ray.shutdown() first")
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    # Slurm and systemd signal every process. Ray's inherit this mask, so they can save first.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        try:
            with set_environment(startup_environment):
                _init_ray(options)
        finally:
            if signal.getsignal(signal.SIGTERM) is not sigterm_handler:
                # Ray's handler would skip the cleanup.
                signal.signal(signal.SIGTERM, sigterm_handler)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield
    finally:
        shut_down_ray()


def _init_ray(options: dict[str, Any]) -> None:
    """Call `ray.init`, retrying a local start, which can time out with a plain Exception."""
    import ray

    for attempt in range(1, _START_ATTEMPTS + 1):
        try:
            with skip_head_services():
                ray.init(log_to_driver=False, logging_level=logging.CRITICAL, **options)
            return
        except Exception as error:
            if options["address"] != "local":
                raise
            reason = str(error).strip().partition("\n")[0]
            if attempt == _START_ATTEMPTS:
                raise Halted(f"Ray did not start in {attempt} attempts: {reason}") from None
            logger.warning(f"Ray did not start; retrying: {reason}")
            shut_down_ray()


def _create_isolated_home(scratch: Path) -> str:
    """Create a HOME with a bootstrap file, without which Ray queries cloud metadata endpoints."""
    home = scratch / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return str(home)

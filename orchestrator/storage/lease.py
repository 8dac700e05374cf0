"""The lease on S3 that shows other machines that a study is running, and its status."""

import json
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from ...search_spaces.errors import BadInput
from ...trainables.common.logs import logger
from .filesystem import FileSystem
from .hashing import hash_json
from .study_store import StudyStore, get_shared_prefix

if TYPE_CHECKING:
    from .s3 import S3FileSystem

_RENEWAL_INTERVAL_SECONDS = 3
_LEASE_SECONDS = 60  # also allows for clock skew


def read_published_status(files: FileSystem, study: str) -> dict[str, Any] | None:
    """Return the status in the lease, with `running` true if the lease has not expired."""
    lease = files.read_json(_get_lease_name(study))
    return lease and lease["status"] | {"running": _is_held(lease)}


@contextmanager
def hold_lease(files: S3FileSystem, study_store: StudyStore) -> Iterator[None]:
    """Hold and renew the study's lease.

    The caller holds the local lock, so an earlier lease of the same holder is stale.
    """
    host, name = socket.gethostname(), _get_lease_name(study_store.directory.name)
    holder = hash_json([host, str(study_store.directory)])

    def renew_lease(new_holder: str | None) -> None:
        """Write the lease conditionally, so that only one of two concurrent drivers proceeds."""
        while True:
            content, version = files.read_versioned(name) or (b"null", None)
            if (lease := json.loads(content)) and _is_held(lease) and lease["holder"] != holder:
                raise BadInput(
                    f"this study is already running on {lease['host']}. "
                    f"If it was killed, wait {_LEASE_SECONDS} s"
                )
            status = study_store.read_local_state("status", ignore_damage=True)
            lease = {"holder": new_holder, "host": host, "time": time.time(), "status": status}
            if files.write_conditionally(name, json.dumps(lease).encode(), version):
                return

    def renew_periodically() -> None:
        is_unavailable = False
        while not stop_event.wait(_RENEWAL_INTERVAL_SECONDS):
            try:
                renew_lease(holder)
            except BadInput as error:
                if not is_unavailable:
                    logger.warning(f"Waiting for the storage: {error}")
                is_unavailable = True
            else:
                if is_unavailable:
                    logger.info("The storage is available again.")
                is_unavailable = False

    renew_lease(holder)
    stop_event = threading.Event()
    thread = threading.Thread(target=renew_periodically, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        with suppress(BadInput):  # the lease then expires
            renew_lease(None)


def _get_lease_name(study: str) -> str:
    return f"{get_shared_prefix(study)}/lease.json"


def _is_held(lease: dict[str, Any]) -> bool:
    return lease["holder"] is not None and time.time() - lease["time"] < _LEASE_SECONDS

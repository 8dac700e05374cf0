"""Checks that each node can access a study's storage and input files."""

import socket
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ...search_spaces.errors import BadInput
from ...trainables.common.logs import redact_secrets
from ..storage.filesystem import StorageError
from ..storage.uris import open_file_system

_CHECK_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class PreflightCheck:
    """Paths for a node to check.

    The driver writes a token file, since equal paths can be on different disks.
    """

    storage: str
    cache_directory: Path  # the driver's
    token: str
    paths: list[tuple[str, str]]  # (key, path)

    def find_error(self, timeout_seconds: float = 0) -> str | None:
        node = f"the node {socket.gethostname()}"
        try:
            files = open_file_system(self.storage, timeout_seconds)
            if not files.exists(self.token):
                return (
                    f"{node} cannot access {self.storage}; set `storage` to an s3:// URI or to a "
                    "directory that all nodes share"
                )
            files.write(self.token, b"")
        except StorageError as error:
            return redact_secrets(f"{node} {error}")
        for key, path in self.paths:
            if not Path(path).exists():
                return (
                    f"{key}: {path} does not exist on {node}; use an s3:// URI or a shared "
                    "directory"
                )
        return None

    def get_shared_cache(self) -> Path | None:
        return self.cache_directory if (self.cache_directory / self.token).exists() else None


@contextmanager
def create_preflight_check(
    storage: str, cache: Path, files: Iterable[tuple[str, str]]
) -> Iterator[PreflightCheck]:
    """Write the token files, and yield a check of them and of the (key, path) pairs in `files`."""
    paths = [(key, path) for key, path in files if Path(path).is_absolute()]
    preflight = PreflightCheck(storage, cache, f".probe-{uuid.uuid4().hex}", paths)
    file_systems = [open_file_system(storage), open_file_system(str(cache))]
    try:
        for file_system in file_systems:
            file_system.write(preflight.token, b"")
        yield preflight
    finally:
        for file_system in file_systems:
            with suppress(StorageError):
                file_system.delete([preflight.token])


def check_node_access(preflight: PreflightCheck, node_ids: list[str]) -> None:
    """Run `preflight` on `node_ids`. A node that joins later is checked when its worker starts."""
    import ray

    remote_check = ray.remote(num_cpus=0, max_retries=0)(PreflightCheck.find_error)
    object_refs = [
        remote_check.options(label_selector={"ray.io/node-id": n}).remote(preflight)
        for n in node_ids
    ]  # pyright: ignore
    for object_ref in ray.wait(
        object_refs, num_returns=len(object_refs), timeout=_CHECK_TIMEOUT_SECONDS
    )[0]:
        with suppress(ray.exceptions.RayError):  # pyright: ignore[reportAttributeAccessIssue]
            if message := ray.get(object_ref):
                raise BadInput(message)

"""The file system of an S3 prefix, and the driver's metadata cache for it."""

import functools
import io
import mimetypes
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, count
from pathlib import Path
from typing import Any

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.config import Config
from s3transfer.exceptions import RetriesExceededError

from ...search_spaces.errors import BadInput
from ...trainables.common.files import write_atomically
from .filesystem import S3_SCHEME, FileInfo, FileSystem, StorageError

MAX_CONNECTIONS = 16
_MIN_ATTEMPTS = 5
_MAX_BACKOFF_SECONDS = 2
_DELETIONS_PER_REQUEST = 1000
_EMPTY_RESULT_CODES = "NoSuchKey", "404", "PreconditionFailed", "ConditionalRequestConflict"
# A response to HEAD has no body, and so only a status code.
_TIMEOUT_CODES = (
    "RequestTimeout",
    "400",
)
_CONNECT_ERRORS = exceptions.EndpointConnectionError, exceptions.ConnectTimeoutError
_TRANSIENT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    RetriesExceededError,
)
_client_lock = threading.Lock()

_CACHED_SUFFIXES = (".json", ".txt")


class S3FileSystem(FileSystem):
    def __init__(self, uri: str, timeout_seconds: float = 0) -> None:
        self._bucket, _, prefix = uri.removeprefix(S3_SCHEME).partition("/")
        if "@" in uri.removeprefix(S3_SCHEME) and ":" in self._bucket:
            raise BadInput(
                "an s3:// URI must not contain keys; configure them in boto3, for example with "
                "AWS_PROFILE"
            )
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self.timeout_seconds = timeout_seconds

    @property
    def endpoint(self) -> str:
        return self._call_with_retries(lambda s3: s3.meta.endpoint_url)

    def get_uri(self, name: str = "") -> str:
        return f"{S3_SCHEME}{self._bucket}/{self._prefix}{name}".rstrip("/")

    def read(self, name: str) -> bytes | None:
        return self._call_with_retries(
            lambda s3: s3.get_object(**self._get_object_arguments(name))["Body"].read()
        )

    def exists(self, name: str) -> bool:
        return (
            self._call_with_retries(lambda s3: s3.head_object(**self._get_object_arguments(name)))
            is not None
        )

    def get_info(self, name: str) -> FileInfo | None:
        response = self._call_with_retries(
            lambda s3: s3.head_object(**self._get_object_arguments(name))
        )
        return response and _to_file_info(response, response["ContentLength"])

    def download(self, name: str, path: Path, size: int) -> None:
        def stream_to_file(s3: Any) -> None:
            with write_atomically(path) as file:
                s3.download_fileobj(
                    **self._get_object_arguments(name),
                    Fileobj=file,
                    Config=_get_transfer_config(size),
                )

        self._call_with_retries(stream_to_file)

    def write(self, name: str, content: bytes) -> None:
        content_type = mimetypes.guess_type(name)[0] or "application/octet-stream"
        options = {
            "ExtraArgs": {"ContentType": content_type},
            "Config": _get_transfer_config(len(content)),
        }
        self._call_with_retries(
            lambda s3: s3.upload_fileobj(
                io.BytesIO(content), **self._get_object_arguments(name), **options
            )
        )

    def read_versioned(self, name: str) -> tuple[bytes, str] | None:
        """Return the content of `name` and the version for `write_conditionally`, or None."""

        def get_object(s3: Any) -> tuple[bytes, str]:
            response = s3.get_object(**self._get_object_arguments(name))
            return response["Body"].read(), response["ETag"]

        return self._call_with_retries(get_object)

    def write_conditionally(self, name: str, content: bytes, version: str | None) -> bool:
        """Write `name` only if it still has `version`, or is still missing if that is None."""
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        return bool(
            self._call_with_retries(
                lambda s3: s3.put_object(
                    **self._get_object_arguments(name), Body=content, **condition
                )
            )
        )

    def delete(self, names: Iterable[str]) -> None:
        keys = ({"Key": self._prefix + name} for name in names)
        for batch in batched(keys, _DELETIONS_PER_REQUEST, strict=False):
            request = {"Bucket": self._bucket, "Delete": {"Objects": batch, "Quiet": True}}
            response = self._call_with_retries(
                lambda s3, request=request: s3.delete_objects(**request)
            )
            for error in response.get("Errors", []):
                raise StorageError(f"cannot delete from {self.get_uri()}: {error['Message']}")

    def list_files(self, directory: str = "") -> dict[str, FileInfo]:
        return {
            item["Key"].removeprefix(self._prefix): _to_file_info(item, item["Size"])
            for item in self._list_objects(directory, "Contents")
            if not item["Key"].endswith("/")  # the placeholder of an empty directory in S3 consoles
        }

    def list_directories(self, directory: str) -> set[str]:
        response = self._list_objects(directory, "CommonPrefixes", Delimiter="/")
        return {item["Prefix"].split("/")[-2] for item in response}

    def _list_objects(self, directory: str, part: str, **options: str) -> list[dict[str, Any]]:
        prefix = self._prefix + (f"{directory}/" if directory else "")

        def collect_pages(s3: Any) -> list[dict[str, Any]]:
            paginator = s3.get_paginator("list_objects_v2")
            pages = paginator.paginate(Bucket=self._bucket, Prefix=prefix, **options)
            return [item for page in pages for item in page.get(part, [])]

        return self._call_with_retries(collect_pages)

    def _get_object_arguments(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def _call_with_retries(self, request: Callable[[Any], Any]) -> Any:
        """Return the result of `request`, or None for a missing file or a failed precondition.

        A transient error is retried a few times, and then until `timeout_seconds` have passed.
        """
        started = time.monotonic()
        for attempt in count(1):
            try:
                with _client_lock:
                    client = _get_client()
                return request(client)
            except exceptions.ClientError as error:
                if (code := error.response["Error"].get("Code")) in _EMPTY_RESULT_CODES:
                    return None
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                reason, is_transient = (
                    error,
                    status >= 500 or status == 429 or code in _TIMEOUT_CODES,
                )
            except (exceptions.BotoCoreError, RetriesExceededError) as error:
                reason, is_transient = error, isinstance(error, _TRANSIENT_ERRORS)
            # An unreachable endpoint fails immediately, since it may be mistyped.
            may_retry = attempt < _MIN_ATTEMPTS and not isinstance(reason, _CONNECT_ERRORS)
            if not (
                is_transient and (may_retry or time.monotonic() - started < self.timeout_seconds)
            ):
                raise StorageError(f"cannot access {self.get_uri()}: {reason}")
            time.sleep(min(0.1 * 2 ** min(attempt, 10), _MAX_BACKOFF_SECONDS))


def _get_transfer_config(size: int) -> TransferConfig:
    """Return a transfer configuration that uses threads only for a multipart file."""
    return TransferConfig(use_threads=size > TransferConfig().multipart_threshold)


def _to_file_info(item: dict[str, Any], size: int) -> FileInfo:
    return FileInfo(size, item["LastModified"].timestamp(), item["ETag"])


@functools.cache
def _get_client() -> Any:
    config = Config(
        connect_timeout=5,
        read_timeout=30,
        retries={"mode": "standard", "total_max_attempts": 2},
        max_pool_connections=MAX_CONNECTIONS,
    )
    return boto3.Session().client("s3", config=config)


class CachingFileSystem(FileSystem):
    """Caches the listing and small files of `s3`, for the driver's thousands of lookups.

    Each top-level directory is listed once, and a subdirectory again after `invalidate_cache`.
    """

    def __init__(self, s3: S3FileSystem) -> None:
        self.s3 = s3
        self._lock = threading.RLock()
        self._listed_roots: set[str] = set()
        self._stale: set[str] = set()
        # By directory, then by name.
        self._file_infos: dict[str, dict[str, FileInfo]] = defaultdict(dict)
        self._contents: dict[str, bytes | None] = {}

    def get_uri(self, name: str = "") -> str:
        return self.s3.get_uri(name)

    def read(self, name: str) -> bytes | None:
        if not ("/" in name and name.endswith(_CACHED_SUFFIXES)):
            return self.s3.read(name)
        with self._lock:
            return self._contents[name] if self.exists(name) else None

    def exists(self, name: str) -> bool:
        directory, root = name.rpartition("/")[0], name.partition("/")[0]
        with self._lock:
            if root not in self._listed_roots:
                self._load_directory(root)
                self._listed_roots.add(root)
            if directory in self._stale:
                self._stale.discard(directory)
                self._load_directory(directory)
            return name in self._file_infos[directory]

    def write(self, name: str, content: bytes) -> None:
        self.s3.write(name, content)
        self.invalidate_cache(name.rpartition("/")[0])

    def delete(self, names: Iterable[str]) -> None:
        names = list(names)
        self.s3.delete(names)
        for name in names:
            self.invalidate_cache(name.rpartition("/")[0])

    def list_files(self, directory: str = "") -> dict[str, FileInfo]:
        return self.s3.list_files(directory)

    def list_directories(self, directory: str) -> set[str]:
        return self.s3.list_directories(directory)

    def invalidate_cache(self, directory: str) -> None:
        self._stale.add(directory)

    def _load_directory(self, directory: str) -> None:
        listing = {
            name: (name.rpartition("/")[0], item)
            for name, item in self.list_files(directory).items()
        }
        changed = [
            name
            for name, (parent, item) in listing.items()
            if name.endswith(_CACHED_SUFFIXES) and self._file_infos[parent].get(name) != item
        ]
        with ThreadPoolExecutor(MAX_CONNECTIONS) as executor:
            self._contents |= zip(changed, executor.map(self.s3.read, changed), strict=True)
        self._file_infos[directory] = {}
        for name, (parent, item) in listing.items():
            self._file_infos[parent][name] = item

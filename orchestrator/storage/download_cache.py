"""Each node's cache of the data and weights that a study reads from S3."""

import functools
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from filelock import FileLock

from ...search_spaces.dotted_keys import FlatConfig
from ...search_spaces.paths import TEST_SETS, is_path_key
from ...trainables.common.logs import logger
from .filesystem import S3_SCHEME, FileInfo, LocalFileSystem, StorageError
from .hashing import hash_json


def get_node_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "avsweep")
    return Path(os.environ.get("AVSWEEP_CACHE") or default).expanduser().absolute()


def download_remote_paths(values: FlatConfig) -> FlatConfig:
    """Return `values` with each s3:// URI replaced by the path of an up-to-date local copy."""

    def resolve_value(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [resolve_value(key, item) for item in value]
        is_remote = isinstance(value, str) and value.startswith(S3_SCHEME)
        return (
            str(_download_uri(value.rstrip("/"), key.startswith(("data.", TEST_SETS))))
            if is_remote
            else value
        )

    return {
        key: resolve_value(key, value) if is_path_key(key) else value
        for key, value in values.items()
    }


@functools.cache
def _download_uri(uri: str, with_neighbors: bool) -> Path:
    """Download `uri`.

    `with_neighbors` adds a file's whole directory, which a manifest refers to.
    """
    from .s3 import MAX_CONNECTIONS, S3FileSystem

    bucket_name, _, key = uri.removeprefix(S3_SCHEME).partition("/")
    s3 = S3FileSystem(S3_SCHEME + bucket_name)
    local = LocalFileSystem(
        get_node_cache_directory() / "s3" / hash_json(s3.endpoint)[:8] / bucket_name
    )
    file_info = s3.get_info(key) if key else None
    directory = key.rpartition("/")[0] if file_info else key
    listing = {key: file_info} if file_info and not with_neighbors else s3.list_files(directory)
    if not listing:
        raise StorageError(f"{uri} is missing")
    for name in listing:
        if {"", ".", ".."} & set(name.split("/")):
            raise StorageError(f"{s3.get_uri(name)} is not a valid file name; rename it")

    def download_file(name: str) -> None:
        s3.download(name, local.root / name, listing[name].size)
        mtime = _encode_version_as_mtime(listing[name])
        os.utime(local.root / name, (mtime, mtime))

    try:
        with FileLock(f"{local.root}.lock"):
            cached = local.list_files(directory)
            if with_neighbors or not file_info:
                local.delete(cached.keys() - listing.keys())
            stale_names = [
                name
                for name, item in listing.items()
                if name not in cached
                or cached[name][:2] != (item.size, _encode_version_as_mtime(item))
            ]
            if stale_names:
                megabytes = sum(listing[name].size for name in stale_names) / 1e6
                logger.info(f"Copying {megabytes:,.0f} MB of {uri} to {local.root}")
            with ThreadPoolExecutor(MAX_CONNECTIONS) as executor:
                list(executor.map(download_file, stale_names))
    except OSError as error:
        raise StorageError(
            f"cannot copy {uri} to {local.root}: {error.strerror}; set AVSWEEP_CACHE to another "
            "directory"
        ) from None
    return local.root / key


def _encode_version_as_mtime(item: FileInfo) -> int:
    """Encode the object's version as an mtime, so that no separate record can disagree with it."""
    return zlib.crc32(item.version.encode()) % 2**30

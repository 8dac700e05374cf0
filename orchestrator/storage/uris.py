"""Opens the file system that a URI or a path names."""

from pathlib import Path

from ...search_spaces.errors import BadInput
from .filesystem import S3_SCHEME, FileSystem, LocalFileSystem


def open_file_system(uri: str, timeout_seconds: float = 0) -> FileSystem:
    if uri.startswith(S3_SCHEME):
        from .s3 import S3FileSystem  # boto3 is slow to import

        return S3FileSystem(uri, timeout_seconds)
    if "://" in uri:
        raise BadInput(f"{uri} is neither a directory nor an s3:// URI")
    return LocalFileSystem(Path(uri).expanduser())

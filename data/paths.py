"""Paths on disk or in an S3-compatible store, and the few things that the two do differently."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from upath import UPath

T = TypeVar("T")
R = TypeVar("R")

AnyPath = Path | UPath
# Without credentials, the S3 client would ask the cloud's metadata address for some.
NO_METADATA = "AWS_EC2_METADATA_DISABLED"
REQUESTS_IN_FLIGHT = 32


def parse_url(url: str) -> UPath:
    """Its errors never repeat the URL, which may hold a secret."""
    parts = urlsplit(url)
    if parts.scheme != "s3" or not parts.netloc:
        raise ValueError("should be a path or s3://BUCKET/KEY; AWS_ENDPOINT_URL names the server")
    if "@" in parts.netloc or ":" in parts.netloc or parts.query:
        raise ValueError(
            "should be just s3://BUCKET/KEY; the server and the keys come from AWS_ENDPOINT_URL, "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    # Other processes write there all the time, so no listing may be remembered.
    bucket = UPath(f"s3://{parts.netloc}/", use_listings_cache=False)
    return bucket.joinpath(*filter(None, url.split("/")[3:]))


@contextmanager
def store_access() -> Iterator[None]:
    """Around all use of an object store, whose client's own errors become OSErrors."""
    os.environ.setdefault(NO_METADATA, "true")
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "NoCredentialsError":
            raise PermissionError(
                "no credentials for the object store: set AWS_ACCESS_KEY_ID and "
                f"AWS_SECRET_ACCESS_KEY, or {NO_METADATA}=false to use this machine's role"
            ) from None
        if type(error).__module__.startswith(("botocore", "aiobotocore", "aiohttp")):
            raise ConnectionError(f"the object store failed: {error}") from None
        raise


def concurrently(function: Callable[[T], R], items: Iterable[T], at: AnyPath) -> list[R]:
    """`map`, with many requests in flight if they go to an object store."""
    if isinstance(at, Path):
        return list(map(function, items))
    pool = ThreadPoolExecutor(REQUESTS_IN_FLIGHT)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def stamp(path: AnyPath) -> str:
    """Changes whenever the file does."""
    if isinstance(path, UPath):
        info = path.fs.info(path.path)
        return f"{info['size']}:{info['ETag']}"
    stat = path.stat()
    # ctime moves even when a tool restores the mtime of a file that it replaced.
    return f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def read_ranges(path: AnyPath, ranges: list[tuple[int, int]]) -> list[bytes]:
    """The bytes of each (start, length), and no more."""
    if isinstance(path, UPath):
        starts, ends = [start for start, _ in ranges], [sum(each) for each in ranges]
        return path.fs.cat_ranges([path.path] * len(ranges), starts, ends, on_error="raise")
    with path.open("rb") as file:
        return [os.pread(file.fileno(), length, start) for start, length in ranges]


def file_sizes(folder: AnyPath) -> dict[str, int]:
    """Of every file below the folder, by relative name. Links to folders are not followed."""
    if isinstance(folder, UPath):
        prefix = folder.path.rstrip("/") + "/"
        found: dict[str, Any] = folder.fs.find(prefix, detail=True)
        return {
            key.removeprefix(prefix): info["size"]
            for key, info in found.items()
            if key.startswith(prefix) and not key.endswith("/")
        }
    sizes = {}
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # Another worker's scratch file.
            if path.is_file():
                sizes[path.relative_to(folder).as_posix()] = path.stat().st_size
    return sizes


def remove_tree(folder: AnyPath) -> None:
    if isinstance(folder, UPath):
        concurrently(lambda name: remove_file(folder / name), file_sizes(folder), folder)
    else:
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)


def remove_file(path: AnyPath) -> None:
    if isinstance(path, UPath):
        path.fs.rm_file(path.path)  # `unlink` would read brackets in the name as a pattern.
    else:
        path.unlink(missing_ok=True)

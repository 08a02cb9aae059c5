"""Build products on disk. Whatever goes wrong with the directory costs a rebuild at worst.

There are no locks to leave behind: processes that miss together each build, and each renames a whole entry into place.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import platformdirs

LIMIT_BYTES = 1 << 30
_ABANDONED_SECONDS = 3600
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    """Where entries lie. It is a folder of our own, so that `ATTNKIT_CACHE_DIR` may name one that is shared."""
    root = os.environ.get("ATTNKIT_CACHE_DIR") or platformdirs.user_cache_dir("attnkit")
    return Path(root).absolute() / (f"kernels-{os.geteuid()}" if hasattr(os, "geteuid") else "kernels")


def cached(key_parts: Sequence[str | bytes], build: Callable[[], bytes]) -> bytes:
    """What `build` returns, or returned before for the same key. The key must cover all that shapes the result."""
    folder = _private_directory()
    if folder is None:
        return build()
    entry = folder / f"{_digest(key_parts)}.entry"
    content = _read(entry)
    if content is None:
        content = build()
        with contextlib.suppress(OSError):
            _write(entry, content)
        with contextlib.suppress(OSError):
            _evict(folder)
    return content


@contextlib.contextmanager
def cached_file(key_parts: Sequence[str | bytes], build: Callable[[], bytes], suffix: str = "") -> Iterator[Path]:
    """The same bytes as a file, to be opened or loaded within the block.

    It is a copy: an entry may be evicted before it is opened, and truncating a loaded library kills the process.
    """
    content = cached(key_parts, build)
    try:
        # The system's temporary directory is second choice because it may be mounted noexec.
        path = _temporary(_private_directory(), content, suffix)
    except OSError:
        path = _temporary(None, content, suffix)
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def _private_directory() -> Path | None:
    folder = directory()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        problem = f"cannot be created ({error.strerror})"
    else:
        writable_by_others = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not writable_by_others):
            return folder
        problem = "can be written by other users, and entries are run as code"
    warnings.warn(
        f"kernels are not cached: {folder} {problem}. Set ATTNKIT_CACHE_DIR to a directory of your own.", stacklevel=1
    )
    return None


def _digest(key_parts: Sequence[str | bytes]) -> str:
    digest = hashlib.sha256()
    for part in key_parts:
        encoded = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(encoded).to_bytes(8, "little") + encoded)
    return digest.hexdigest()


def _checksum(entry: Path, content: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + content).digest()


def _read(entry: Path) -> bytes | None:
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    content = stored[_CHECKSUM_BYTES:]
    if stored[:_CHECKSUM_BYTES] != _checksum(entry, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(entry)  # Eviction goes by this time.
    return content


def _temporary(folder: Path | None, content: bytes, suffix: str = "") -> Path:
    descriptor, name = tempfile.mkstemp(suffix, "attnkit-", folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
    except BaseException:
        os.unlink(name)
        raise
    return Path(name)


def _write(entry: Path, content: bytes) -> None:
    partial = _temporary(entry.parent, _checksum(entry, content) + content)
    try:
        partial.replace(entry)
    finally:
        partial.unlink(missing_ok=True)


def _evict(folder: Path) -> None:
    """Remove what killed processes left, and the least recently used entries beyond the limit."""
    entries = []
    for file in list(os.scandir(folder)):
        with contextlib.suppress(FileNotFoundError):
            status = file.stat()
            if file.name.endswith(".entry"):
                entries.append((status.st_mtime_ns, status.st_size, file.path))
            elif file.name.startswith("attnkit-") and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                os.unlink(file.path)
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > LIMIT_BYTES:
            Path(path).unlink(missing_ok=True)

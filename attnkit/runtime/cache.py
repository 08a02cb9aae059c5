"""Build products on disk. Whatever goes wrong with the directory costs a rebuild at worst.

There are no locks to leave behind: processes that miss together each build, and each renames a whole entry into place.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import platformdirs

import attnkit
from attnkit._errors import Unavailable
from attnkit.runtime.files import TEMPORARY_PREFIX, write_whole

LIMIT_BYTES = 1 << 30
_ABANDONED_SECONDS = 3600
_SOURCES = (".py", ".h", ".cpp")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    """Where entries lie. It is a folder of our own, so that `ATTNKIT_CACHE_DIR` may name one that is shared."""
    root = os.environ.get("ATTNKIT_CACHE_DIR") or platformdirs.user_cache_dir("attnkit")
    return Path(root).expanduser().absolute() / f"kernels-{os.geteuid()}"


def source_digest(*paths: str | Path) -> str:
    """Text that changes with these files, or with any source under these folders: the key's part for our own code."""
    parts: list[str | bytes] = []
    for path in map(Path, paths):
        files = sorted(each for each in path.rglob("*") if each.suffix in _SOURCES) if path.is_dir() else [path]
        for file in files:
            with contextlib.suppress(OSError):  # without source, the version has to do
                parts += [file.name, file.read_bytes()]
    return _digest([attnkit.__version__, *parts])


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
            write_whole(entry, _checksum(entry, content) + content, cache_entry=True)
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
        # The system's temporary directory is second choice because it is more often mounted noexec.
        folder = _private_directory()
        path = _temporary(folder if folder and _can_load_from(folder) else None, content, suffix)
    except OSError:
        try:
            path = _temporary(None, content, suffix)
        except OSError as error:
            raise no_room(error) from error
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def no_room(error: OSError) -> Unavailable:
    """The exception for a build that has nowhere to put its files."""
    return Unavailable(f"a build cannot write its temporary files: {error}. Set TMPDIR to a directory with room.")


def is_abandoned(status: os.stat_result) -> bool:
    """Whether a temporary file or folder is ours, and so old that whoever made it must have been killed."""
    return _is_private(status) and time.time() - status.st_mtime > _ABANDONED_SECONDS


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _can_load_from(folder: Path) -> bool:
    """A library is opened by its path, so nobody else may be able to put another folder in this one's place."""
    parent = folder.parent.stat()
    others = stat.S_IWOTH | (stat.S_IWGRP if parent.st_gid != os.geteuid() else 0)  # many users have a group alone
    replaceable = parent.st_mode & others and not parent.st_mode & stat.S_ISVTX
    return not replaceable and not os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0)


def _private_directory() -> Path | None:
    try:
        folder = directory()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(folder.stat()):
            return folder
        problem = f"{folder} can be written by other users, and entries are run as code"
    except (OSError, RuntimeError) as error:  # the latter, if there is no home directory
        problem = f"their directory cannot be created ({error})"
    warnings.warn(f"kernels are not cached: {problem}. Set ATTNKIT_CACHE_DIR to a directory of your own.", stacklevel=1)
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
        with entry.open("rb") as file:
            # The folder was checked by its name, and may have been swapped since.
            stored = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    content = stored[_CHECKSUM_BYTES:]
    if stored[:_CHECKSUM_BYTES] != _checksum(entry, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(entry)  # Eviction goes by this time.
    return content


def _temporary(folder: Path | None, content: bytes, suffix: str) -> Path:
    path = Path(folder or tempfile.gettempdir(), f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}{suffix}")
    write_whole(path, content, cache_entry=True)
    return path


def _evict(folder: Path) -> None:
    """Remove what killed processes left, and the least recently used entries beyond the limit."""
    entries = []
    for file in list(os.scandir(folder)):
        with contextlib.suppress(OSError):
            status = file.stat()
            if file.name.endswith(".entry"):
                entries.append((status.st_mtime_ns, status.st_size, file.path))
            elif file.name.startswith(TEMPORARY_PREFIX) and is_abandoned(status):
                os.unlink(file.path)
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > LIMIT_BYTES:
            with contextlib.suppress(OSError):
                os.unlink(path)

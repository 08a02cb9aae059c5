"""Finds clang and lld, and runs them in subprocesses, because bad source can abort them."""

import contextlib
import errno
import functools
import importlib.util
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from attnkit._errors import CompileError, Unavailable
from attnkit.runtime import cache

_LOG_CHARACTERS = 6000
_FOLDER_PREFIX = "attnkit-build-"
_VARIABLES = ("CCC_OVERRIDE_OPTIONS", "CPATH", "CPLUS_INCLUDE_PATH", "NIX_CFLAGS_COMPILE", "ZIG_LIB_DIR", "ZIG_LIBC")
"""The environment variables through which clang and zig take flags or headers."""


def zig() -> str:
    """The executable of the ziglang wheel, which holds clang and lld."""
    package = importlib.util.find_spec("ziglang")
    path = package and package.origin and shutil.which("zig", path=os.path.dirname(package.origin))
    if not path:
        raise Unavailable("HIP source is compiled by the clang in the ziglang wheel. Run: pip install ziglang==0.17.1")
    return path


def device_clang() -> list[str]:
    """The command that starts the clang for AMD code: the pinned one, unless `ATTNKIT_CLANG` names another."""
    name = os.environ.get("ATTNKIT_CLANG")
    if not name:
        return [zig(), "clang"]
    path = shutil.which(name)
    if path is None:
        raise Unavailable(f"ATTNKIT_CLANG is {name!r}, which is not an executable. Unset it to use the pinned clang.")
    return [os.path.abspath(path)]


def identity(executable: str) -> str:
    """Text that changes with a compiler's version and settings. The pinned one is not started for it."""
    status = os.stat(executable)
    file = f"{os.path.realpath(executable)} {status.st_size} {status.st_mtime_ns}"
    settings = [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]
    return "\n".join([file, *settings, "" if executable == zig() else _version(executable, file)])


@functools.cache
def _version(executable: str, file: str) -> str:
    """The file may be a wrapper, which stays the same when the compiler behind it changes."""
    with build_folder() as folder:
        return run([executable, "--version"], folder, f"`{executable} --version`")


@contextlib.contextmanager
def build_folder() -> Iterator[Path]:
    """An empty folder that lasts for the block."""
    # A TemporaryDirectory would be removed under us by any forked child that exits meanwhile.
    try:
        folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX))
    except OSError as error:
        raise cache.no_room(error) from error
    try:
        yield folder
    except OSError as error:
        raise cache.no_room(error) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        _sweep(folder.parent)


@functools.cache
def _sweep(parent: Path) -> None:
    """Remove the folders of builds that were killed, once in a process."""
    for folder in parent.glob(f"{_FOLDER_PREFIX}*"):
        with contextlib.suppress(OSError):
            if cache.is_abandoned(folder.lstat()):
                shutil.rmtree(folder)


def run(command: Sequence[str], folder: Path, subject: str) -> str:
    """Run one step of a build in `folder`, and return its diagnostics."""
    # Left alone, zig keeps a copy of all it builds under the home directory, without limit.
    environment = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": str(folder), "ZIG_LOCAL_CACHE_DIR": str(folder)}
    try:
        result = subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise Unavailable(f"cannot start {command[0]}: {error.strerror}. Reinstall it.") from error
    log = (result.stdout + result.stderr).decode(errors="replace")
    if result.returncode and ("No space left" in log or "NoSpaceLeft" in log):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
    if result.returncode:
        raise CompileError(f"{subject} did not compile (exit status {result.returncode}):\n{log[:_LOG_CHARACTERS]}")
    return log

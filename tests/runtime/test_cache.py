import errno
import os
import signal
import subprocess
import sys

import platformdirs
import pytest

from attnkit._errors import Unavailable
from attnkit.runtime import cache


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path / "a cache; $HOME"))


def must_not_build():
    raise AssertionError("the entry was rebuilt")


def python(code):
    return subprocess.Popen([sys.executable, "-c", f"from attnkit.runtime.cache import cached\n{code}"])


def test_a_key_is_built_once():
    assert cache.cached(["a", b"b"], lambda: b"built") == b"built"
    assert cache.cached(["a", b"b"], must_not_build) == b"built"


def test_the_boundaries_between_key_parts_matter():
    cache.cached(["ab", "c"], lambda: b"first")
    assert cache.cached(["a", "bc"], lambda: b"second") == b"second"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt_and_mended(damage):
    cache.cached(["key"], lambda: b"content")
    (entry,) = cache.directory().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached(["key"], lambda: b"again") == b"again"
    assert cache.cached(["key"], must_not_build) == b"again"


def test_only_the_owner_can_reach_entries():
    cache.cached(["key"], lambda: b"content")
    assert [path.stat().st_mode & 0o077 for path in (cache.directory(), *cache.directory().iterdir())] == [0, 0]


def test_a_directory_that_others_can_write_is_not_trusted():
    cache.cached(["key"], lambda: b"planted")
    cache.directory().chmod(0o777)
    with pytest.warns(UserWarning, match="other users"):
        assert cache.cached(["key"], lambda: b"fresh") == b"fresh"


def test_a_directory_that_cannot_be_created_costs_a_rebuild():
    cache.directory().parent.write_text("a file")
    with pytest.warns(UserWarning, match="ATTNKIT_CACHE_DIR"), cache.cached_file(["key"], lambda: b"fresh") as path:
        assert path.read_bytes() == b"fresh"


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_directory_still_serves_what_it_holds(number, monkeypatch):
    cache.cached(["old"], lambda: b"old")
    create = os.open

    def refuse(path, *arguments, **options):
        if os.path.dirname(path) == str(cache.directory()):
            raise OSError(number, os.strerror(number))
        return create(path, *arguments, **options)

    monkeypatch.setattr(os, "open", refuse)
    assert cache.cached(["new"], lambda: b"new") == b"new"
    assert len(list(cache.directory().iterdir())) == 1
    with cache.cached_file(["old"], must_not_build) as path:
        assert path.read_bytes() == b"old"


def test_the_least_recently_used_entries_go_first(monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 2500)
    for key in "ab":
        cache.cached([key], lambda: bytes(1000))
    for entry in cache.directory().iterdir():
        os.utime(entry, (0, 0))
    cache.cached(["a"], must_not_build)
    cache.cached(["c"], lambda: bytes(1000))
    assert cache.cached(["a"], must_not_build) == cache.cached(["c"], must_not_build) == bytes(1000)
    assert cache.cached(["b"], lambda: b"rebuilt") == b"rebuilt"


def test_an_entry_is_private_whatever_lay_in_its_place(tmp_path):
    cache.cached(["key"], lambda: b"old")
    (entry,), other = cache.directory().iterdir(), tmp_path / "other"
    other.write_text("kept")
    other.chmod(0o666)
    entry.unlink()
    entry.symlink_to(other)
    assert cache.cached(["key"], lambda: b"new") == b"new"
    assert (entry.lstat().st_mode & 0o777, other.read_text()) == (0o600, "kept")


def test_a_write_that_was_killed_is_ignored_then_swept():
    killed = python("import os\nos.replace = lambda *_: os.kill(os.getpid(), 9)\ncached(['key'], lambda: b'lost')")
    assert killed.wait() == -signal.SIGKILL
    (partial,) = cache.directory().iterdir()
    os.utime(partial, (0, 0))
    assert cache.cached(["key"], lambda: b"fresh") == b"fresh"
    assert not partial.exists()


def test_eight_processes_fill_one_empty_cache():
    code = "for n in range(40): assert cached([str(n)], lambda: bytes([n]) * 50_000) == bytes([n]) * 50_000"
    processes = [python(code) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    assert len(list(cache.directory().iterdir())) == 40


def test_a_cached_file_lasts_for_its_block():
    with cache.cached_file(["key"], lambda: b"library", ".so") as path:
        assert (path.suffix, path.read_bytes()) == (".so", b"library")
    assert not path.exists()


def test_a_digest_follows_every_source_file_under_a_folder(tmp_path):
    (tmp_path / "inner").mkdir()
    digests = [cache.source_digest(tmp_path)]
    for name, text in [("inner/a.py", "1"), ("inner/a.py", "2"), ("b.h", ""), ("inner/a.pyc", "ignored")]:
        (tmp_path / name).write_text(text)
        digests.append(cache.source_digest(tmp_path))
    assert len(set(digests)) == 4 and digests[-1] == digests[-2]


def test_an_entry_that_others_can_write_is_not_trusted():
    cache.cached(["key"], lambda: b"planted")
    next(cache.directory().iterdir()).chmod(0o666)
    assert cache.cached(["key"], lambda: b"fresh") == b"fresh"


def test_a_library_is_not_loaded_from_a_folder_that_others_could_replace():
    cache.cached(["key"], lambda: b"library")
    for mode, inside in [(0o777, False), (0o1777, True)]:
        cache.directory().parent.chmod(mode)
        with cache.cached_file(["key"], must_not_build) as path:
            assert (path.parent == cache.directory()) == inside


def test_a_user_with_no_home_directory_can_build(monkeypatch):
    def homeless(name):
        raise RuntimeError("could not determine the home directory")

    monkeypatch.delenv("ATTNKIT_CACHE_DIR")
    monkeypatch.setattr(platformdirs, "user_cache_dir", homeless)
    with pytest.warns(UserWarning, match="ATTNKIT_CACHE_DIR"):
        assert cache.cached(["key"], lambda: b"fresh") == b"fresh"


def test_a_disk_that_fills_during_a_write_keeps_no_part_of_it():
    limit = "import resource as r, signal as s\ns.signal(s.SIGXFSZ, s.SIG_IGN)\nr.setrlimit(r.RLIMIT_FSIZE, (99, 99))\n"
    assert python(limit + "assert cached(['key'], lambda: bytes(5000)) == bytes(5000)").wait() == 0
    assert not list(cache.directory().iterdir())


def test_a_library_with_nowhere_to_lie_says_so(monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "open", refuse)
    with pytest.raises(Unavailable, match="TMPDIR"), cache.cached_file(["key"], lambda: b"library"):
        pass

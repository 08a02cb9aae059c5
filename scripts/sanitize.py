"""Runs the GPU tests under compute-sanitizer, and exits with 1 unless all have passed with nothing reported.

One sanitizer over xdist's workers does not start. So each pytest process gets its own, and loads this file as a plugin,
through which it takes tests from a shared queue. Passes are recorded, and a second run goes on where the first stopped.
"""

from __future__ import annotations

import argparse
import hashlib
import itertools
import math
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).parents[1]
OPTIONS = {
    "memcheck": ["--padding", "64"],
    "racecheck": ["--racecheck-num-workers", "2", "--num-cuda-barriers", "32"],
}
_FIRST_PORTS, _PORTS_EACH = {"memcheck": 49152, "racecheck": 57344}, 20
_GRACE_SECONDS = 15
_REPORTED = re.compile(rb"========= \w+ SUMMARY: [1-9]")


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()


def _outcomes(folder: Path) -> dict[str, str]:
    """The latest outcome of each test."""
    path = folder / "outcomes.txt"
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {name: outcome for outcome, _, name in (line.partition(" ") for line in lines)}


def _record(outcome: str, name: str) -> None:
    with (Path(os.environ["SANITIZE_FOLDER"]) / "outcomes.txt").open("a", encoding="utf-8") as file:
        file.write(f"{outcome} {name}\n")


def pytest_configure() -> None:
    """Leave the accuracy rule's references to the plain run. With them, memcheck runs out of GPU memory.

    Both passes of every kernel still run, and so does whatever else a test asserts.
    """
    from attnkit.testing import accuracy

    class Empty(accuracy.Dense):
        def chunks(self) -> Iterator[Any]:
            return iter(())

    vars(accuracy).update(
        Dense=Empty,
        reference=lambda attention, q, *_, **__: (q, q),
        _compare=lambda *_: accuracy.Accuracy(math.nan, math.nan),
    )


def pytest_runtestloop(session: pytest.Session) -> bool:
    # A test that outlasts the time ends its process, even from within a kernel, so that the sanitizer still sums up.
    deadline = float(os.environ["SANITIZE_DEADLINE"])
    if math.isfinite(deadline):
        watch = threading.Timer(deadline + _GRACE_SECONDS - time.time(), os._exit, [0])
        watch.daemon = True
        watch.start()
    queue, known = Path(os.environ["SANITIZE_QUEUE"]), _outcomes(Path(os.environ["SANITIZE_FOLDER"]))
    (queue / f"{os.getpid()}.tests").write_text("\n".join(item.nodeid for item in session.items), encoding="utf-8")
    files = itertools.groupby(session.items, key=lambda item: item.path)
    in_turn = itertools.zip_longest(*(list(items) for _, items in files))  # a run that is cut short has seen each file
    for item in filter(None, itertools.chain.from_iterable(in_turn)):
        if time.time() > deadline:
            break
        if known.get(item.nodeid) in ("passed", "skipped"):
            continue
        try:
            (queue / _digest(item.nodeid)).mkdir()
        except FileExistsError:
            continue
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
    return True


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _record(report.outcome, report.nodeid)


def _start(index: int, arguments: argparse.Namespace, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    """Without the caching allocator a tensor's end is an allocation's. The first process has the tests that need it."""
    marks = "gpu"
    if arguments.tool == "memcheck":
        marks = "gpu and not caching_allocator" if index else "gpu and caching_allocator"
        environment = environment | ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if index else {})
    command = ["compute-sanitizer", "--tool", arguments.tool, *OPTIONS[arguments.tool], "--error-exitcode", "1"]
    port = _FIRST_PORTS[arguments.tool] + _PORTS_EACH * index
    command += ["--target-processes", "application-only", "--port", str(port)]
    command += ["--launch-timeout", "0", "--kernel-name", "kns=attnkit", "--report-api-errors", "no"]
    command += ["--require-cuda-init", "no"]  # a process may find the queue empty
    command += [sys.executable, "-m", "pytest", "-q", "-p", "scripts.sanitize", "-m", marks, *arguments.paths]
    with (arguments.folder / f"{index}.log").open("ab") as log:
        return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=OPTIONS)
    parser.add_argument("folder", type=lambda text: Path(text).resolve(), help="for the logs and the outcomes")
    parser.add_argument("paths", nargs="*", help="the tests to run; all of them if none")
    parser.add_argument("--processes", type=int, default=os.cpu_count() or 2, help="at least two are used")
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="start no test after this long, and end soon after"
    )
    arguments = parser.parse_intermixed_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as queue:
        environment = os.environ | {
            "SANITIZE_FOLDER": str(arguments.folder),
            "SANITIZE_QUEUE": queue,
            "SANITIZE_DEADLINE": str(time.time() + arguments.seconds),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "ATTNKIT_TEST_SMALL": "1" if arguments.tool == "racecheck" else "",
            "OMP_NUM_THREADS": "1",
        }
        processes = [_start(index, arguments, environment) for index in range(max(arguments.processes, 2))]
        codes = [process.wait() for process in processes]
        lists = [path.read_text(encoding="utf-8").splitlines() for path in Path(queue).glob("*.tests")]
    known = _outcomes(arguments.folder)
    found = [known.get(name, "not run") for name in set().union(*lists)]
    print(", ".join(f"{found.count(outcome)} {outcome}" for outcome in ("passed", "skipped", "failed", "not run")))
    # A test passes whatever the sanitizer saw, so the logs of the runs that this one continues count too.
    faulty = {log for log in arguments.folder.glob("*.log") if _REPORTED.search(log.read_bytes())}
    fine = 0, pytest.ExitCode.NO_TESTS_COLLECTED
    faulty |= {arguments.folder / f"{index}.log" for index, code in enumerate(codes) if code not in fine}
    for log in sorted(faulty):
        print(f"A test failed or the sanitizer reported something: see {log}")
    return int(bool(faulty) or "failed" in found or "not run" in found or not found)


if __name__ == "__main__":
    sys.exit(main())

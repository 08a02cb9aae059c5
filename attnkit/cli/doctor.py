"""`attnkit doctor`."""

import contextlib
import functools
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from attnkit import components
from attnkit._errors import AttnkitError
from attnkit.blueprint import Blueprint
from attnkit.cli.bench.settings import Settings
from attnkit.cli.measure import attending, choose_device, inaccuracy
from attnkit.cli.options import Shape
from attnkit.cli.printing import json_text, print_columns, printable
from attnkit.cli.workload import Tensors, Workload
from attnkit.ops import modes
from attnkit.ops.attention import Attention
from attnkit.ops.quantisation.quantiser import values_of
from attnkit.ops.quantisation.sage import prepare, sage_attention
from attnkit.ops.sequences import Paged
from attnkit.runtime.compilers import nvidia, toolchain
from attnkit.runtime.executor import Executor
from attnkit.runtime.files import write_whole
from attnkit.runtime.hip import HipExecutor
from attnkit.runtime.probes import Finding, Probe, probes_for
from attnkit.targets import Target
from attnkit.testing import reference

_PAGE_SIZE = 16
_SAGE_MODES = {"qk_int8": 2.0**-7, "all_fp8": 2.0**-5}
"""The relative error that each is allowed, against its own decoded tensors."""


class _Case(NamedTuple):
    name: str
    blueprint: Blueprint
    shape: Shape
    backward: bool = False
    paged: bool = False


def _shape(dtype: str, head_dim: int, q_len: int = 273, kv_len: int = 333) -> Shape:
    """Lengths that fill several tiles and end inside one."""
    return Shape(dtype=dtype, head_dim=head_dim, batch=1, heads=2, kv_heads=1, q_len=q_len, kv_len=kv_len)


_CAUSAL = Blueprint(mask=components.Causal())
_VARIANT = Blueprint(
    score=[components.Softcap(30.0), components.Alibi()],
    mask=components.SlidingWindow(100),
    state=components.Softmax(sinks=True),
)
_CASES = (
    _Case("float16, head size 64", Blueprint(), _shape("float16", 64)),
    _Case("causal bfloat16, head size 128, with gradients", _CAUSAL, _shape("bfloat16", 128), backward=True),
    _Case("bfloat16, head size 256", Blueprint(), _shape("bfloat16", 256)),
    _Case("float32, head size 32", _CAUSAL, _shape("float32", 32)),
    _Case("misaligned float16, head size 59", _CAUSAL, _shape("float16", 59)),
    _Case("decoding", _CAUSAL, _shape("bfloat16", 128, q_len=1, kv_len=1500)),
    _Case("packed queries on pages", _CAUSAL, _shape("bfloat16", 128, kv_len=21 * _PAGE_SIZE), paged=True),
    _Case("softcap, ALiBi, window and sinks, with gradients", _VARIANT, _shape("float16", 64), backward=True),
    _Case("mask in a tensor", Blueprint(mask=components.TensorMask()), _shape("bfloat16", 64)),
)


class _Report:
    """The file is whole before each check starts, because a fault on a GPU may end the process."""

    def __init__(self, file: Path, machine: dict[str, str]) -> None:
        self._file, self._machine = file, machine
        self.checks: list[dict[str, Any]] = []
        self.write(running="the device")

    def attempt(self, name: str, check: Callable[[], list[Finding]]) -> None:
        self.write(running=name)
        try:
            findings = check()
        except Exception as error:
            findings = [Finding(name, f"{type(error).__name__}: {error}")]
        wrong = [each for each in findings if each.mismatch]
        count = f" ({len(findings) - len(wrong)} of {len(findings)})" * (len(findings) > 1)
        print(f"  {'FAILED' if wrong else 'ok':6}  {name}{count}", flush=True)
        print_columns(((each.name, each.mismatch or "") for each in wrong), 10)
        self.checks += [{"name": each.name, "failure": each.mismatch and _private(each.mismatch)} for each in findings]

    @property
    def failures(self) -> int:
        return sum(each["failure"] is not None for each in self.checks)

    def write(self, running: str | None) -> None:
        sound = running is None and not self.failures
        document = {"sound": sound, "unfinished": running, "machine": self._machine, "checks": self.checks}
        write_whole(self._file, json_text(document).encode())


def doctor(device_name: str | None, simulate: str | None, file: Path) -> bool:
    """Describe the machine, probe its instructions, check kernels against float64, and say whether all passed."""
    device = choose_device(device_name, bool(simulate))
    with modes.simulate(simulate) if simulate else contextlib.nullcontext():
        executor, machine = _examine(device, bool(simulate))
        print("machine")
        print_columns((name, printable(value)) for name, value in machine.items())
        report = _Report(file, machine)
        if executor is None:
            report.checks.append({"name": "the device", "failure": machine["target"]})
        else:
            _run_checks(executor, device, report)
    report.write(running=None)
    print(f"\n{report.failures} of {len(report.checks)} checks failed. The report is in {file}.")
    return not report.failures


def _run_checks(executor: Executor, device: torch.device, report: _Report) -> None:
    if isinstance(executor, HipExecutor):
        executor.trusted = True  # A chip that would be refused is the one whose report is wanted.
    if executor.target.vendor != "cpu":
        print("\ninstructions, against the host")
        for probe in probes_for(executor.target):
            report.attempt(probe.name, functools.partial(_probe, probe, executor, device))
    print("\nkernels, against float64")
    for case in _CASES:
        report.attempt(case.name, functools.partial(_attend, case, executor.target, device))
    for mode in _SAGE_MODES if any(each.dtype.bytes == 1 for each in executor.target.instructions) else ():
        report.attempt(f"Sage attention, {mode}", functools.partial(_sage, mode, executor.target, device))


def _probe(probe: Probe, executor: Executor, device: torch.device) -> list[Finding]:
    return probe.run(executor.load(probe.kernel), device)


def _attend(case: _Case, target: Target, device: torch.device) -> list[Finding]:
    tensors = Workload.of(case.blueprint, case.shape, target).tensors().to(device)
    tensors = tensors.tracked() if case.backward else tensors
    call = _on_pages(case.blueprint, tensors) if case.paged else attending(case.blueprint, tensors, case.backward)
    return [Finding(case.name, inaccuracy(call(), case.blueprint, tensors))]


def _sage(mode: str, target: Target, device: torch.device) -> list[Finding]:
    tensors = Workload.of(_CAUSAL, _shape("bfloat16", 128), target).tensors().to(device)
    plain = tensors.q, tensors.k, tensors.v
    exact, _ = reference(_CAUSAL, *map(values_of, prepare(*plain, mode, 128)))
    error = float((sage_attention(*plain, mode=mode, causal=True) - exact).norm() / exact.norm())
    failure = (
        None if error <= _SAGE_MODES[mode] else f"it is {error:.1e} from float64, of {_SAGE_MODES[mode]:.0e} allowed"
    )
    return [Finding(f"Sage attention, {mode}", failure)]


def _on_pages(blueprint: Blueprint, tensors: Tensors) -> Callable[[], torch.Tensor]:
    """The call on one sequence, whose pages lie in reverse order."""
    q, k, v = (each[0].transpose(0, 1) for each in (tensors.q, tensors.k, tensors.v))
    indices = functools.partial(torch.tensor, dtype=torch.int32, device=q.device)
    pages = Paged(indices([range(len(k) // _PAGE_SIZE)]).flip(1), indices([len(k)]), indices([0, len(q)]))
    k, v = (each.unflatten(0, (-1, _PAGE_SIZE)).flip(0) for each in (k, v))
    return lambda: Attention(blueprint)(q, k, v, sequences=pages).transpose(0, 1)[None]


def _examine(device: torch.device, simulated: bool) -> tuple[Executor | None, dict[str, str]]:
    """What runs kernels, if anything can, and the facts that a bug report needs."""
    reachable = device.type == "cpu" or torch.cuda.is_available()
    facts = {"system": platform.platform(), **Settings(device if reachable else torch.device("cpu")).machine()}
    del facts["dtype"]
    facts |= {"clang": _version(_clang), "nvrtc": _version(lambda: ".".join(map(str, nvidia.load_nvrtc()[1])))}
    facts |= {name: value for name, value in sorted(os.environ.items()) if name.startswith(("ATTNKIT_", "HSA_"))}
    executor = None
    try:
        executor = modes.choose_executor(device)
        facts |= {"target": "simulated " * simulated + executor.target.name, "processors": str(executor.processors())}
        if isinstance(executor, HipExecutor):
            facts |= {"chip": executor.chip, **executor.versions()}
    except AttnkitError as error:
        executor, facts["target"] = None, f"none: {error}"
    return executor, {name: _private(value) for name, value in facts.items()}


def _version(find: Callable[[], str]) -> str:
    try:
        return find()
    except AttnkitError as error:
        return f"none: {error}"


def _clang() -> str:
    with toolchain.build_folder() as folder:
        return toolchain.run([*toolchain.device_clang(), "--version"], folder, "a version query").partition("\n")[0]


def _private(text: str) -> str:
    """Without the user's name, which the path of a home directory gives away."""
    home = os.path.expanduser("~").rstrip(os.sep)
    return text.replace(home + os.sep, "~" + os.sep) if home else text

"""`attnkit run`."""

import contextlib
from typing import Any

import attrs
import torch

from attnkit import testing
from attnkit.blueprint import Blueprint
from attnkit.cli.measure import attending, choose_device, elapsed, inaccuracy, warm_times
from attnkit.cli.options import Shape
from attnkit.cli.printing import duration, print_columns, print_json, printable, title
from attnkit.cli.workload import Workload
from attnkit.ops import modes


def run(
    blueprint: Blueprint,
    shape: Shape,
    simulate: str | None,
    device_name: str | None,
    backward: bool,
    seed: int,
    as_json: bool,
) -> bool:
    """Print what happened, and say whether the output was accurate."""
    blueprint = attrs.evolve(blueprint, dropout=0.0)
    device, outputs = choose_device(device_name, bool(simulate)), []
    with modes.simulate(simulate) if simulate else contextlib.nullcontext():
        target = modes.choose_executor(device).target
        workload = Workload.of(blueprint, shape, target, **({"heads": 2, "length": 256} if simulate else {}))
        tensors = workload.tensors(seed).to(device)
        tensors = tensors.tracked() if backward else tensors
        call = attending(blueprint, tensors, backward)
        first = elapsed(lambda: outputs.append(call()), device)
        warm = None if simulate else warm_times([call], device)[0]
    with torch.no_grad():
        exact = testing.reference(blueprint, tensors.q, tensors.k, tensors.v, inputs=tensors.inputs)[0]
        errors = (outputs[0].to(exact.device, torch.float64) - exact).abs()
    failure = inaccuracy(outputs[0], blueprint, tensors)
    report: dict[str, Any] = {
        "name": blueprint.name,
        "target": target.name,
        "simulated": bool(simulate),
        "backward": backward,
        "problem": workload.record(),
        "random": [*(() if workload.given else "qkv"), *workload.random_inputs],
        "unused": workload.unused,
        "largest_error": errors.max().item() if errors.numel() else 0.0,
        "accurate": failure is None,
        "first_call_seconds": first,
        "warm_call_seconds": warm,
    }
    if as_json:
        print_json(report)
        return failure is None
    print(f"{title(blueprint)} on {'simulated ' * bool(simulate)}{target}: {workload}")
    verdict = (
        "within the accuracy rule" + ", gradients included" * backward
        if failure is None
        else f"NOT ACCURATE\n{failure}"
    )
    rows = [
        ("random", report["random"] and f"{printable(', '.join(report['random']))} (seed {seed})"),
        ("unused", printable(", ".join(workload.unused))),
        ("error", f"{report['largest_error']:.2e} against float64, {verdict}"),
        ("first call", f"{duration(first)}, with tracing and any compilation"),
        ("warm call", "not timed in the simulator" if warm is None else duration(warm) + ", both passes" * backward),
    ]
    print_columns(row for row in rows if row[1])
    return failure is None

"""`attnkit check`."""

import os
from collections.abc import Iterator
from typing import Any

from attnkit import traits
from attnkit._errors import InvalidConfig, Unavailable
from attnkit.blueprint import Blueprint, Implementation
from attnkit.blueprint.blueprint import BLUEPRINT, IMPLEMENTATION, forced_for
from attnkit.blueprint.encoding import encode
from attnkit.cli.options import Shape
from attnkit.cli.passes import Passes
from attnkit.cli.printing import inline, print_columns, print_json, title
from attnkit.cli.static_report import PassReport, static_rows
from attnkit.cli.workload import Workload
from attnkit.components import kernels
from attnkit.dsl.ir import Work
from attnkit.ops.attention import Attention
from attnkit.ops.plan.program import EmittedKernel, Program
from attnkit.targets import Target, get_target, target_names

_MATHEMATICS = ("score", "mask", "state", "scale", "dropout", "query_reader", "key_reader", "value_reader", "writer")
_EACH = {"row": "query", "column": "key", "diagonal": "distance", "score": "score"}
_CALLERS = tuple(os.path.dirname(each.__file__ or "") for each in (kernels, traits))


def check(blueprint: Blueprint, shape: Shape, target_name: str | None, backward: bool, as_json: bool) -> bool:
    """Print what a blueprint expands into, and say whether it is sound.

    Among all targets, one that cannot run it is no fault, unless the blueprint has a table for that target.
    The backward pass is checked wherever the blueprint forces any of it.
    """
    reports: dict[str, dict[str, Any]] = {}
    faulty = False
    for target in map(get_target, [target_name] if target_name else target_names()):
        workload = Workload.of(blueprint, shape, target)
        trains = backward or forced_for(blueprint, target.name).backward is not None
        problem = workload.with_gradients() if trains else workload.problem
        try:
            program = Attention(blueprint).emit(target, problem)
        except (InvalidConfig, Unavailable) as error:
            if target_name and not as_json:
                raise
            faulty |= isinstance(error, InvalidConfig) or target.name in dict(blueprint.target)
            reports[target.name] = {"problem": workload.record(), "error": str(error)}
        else:
            reports[target.name] = {"problem": workload.record(), **_report(program, target, bool(target_name))}
            if target_name and target.vendor != "cpu":
                reports[target.name] |= _static(Passes.trace(blueprint, problem, target))
        if not as_json:
            if len(reports) == 1:
                _print_mathematics(blueprint)
            _print_target(f"{target}: {workload}", reports[target.name])
    valid = not faulty and any("error" not in report for report in reports.values())
    if as_json:
        print_json({"valid": valid, "blueprint": encode(blueprint, BLUEPRINT, lenient=True), "targets": reports})
    return valid


def choices(implementation: Implementation) -> dict[str, Any]:
    """An implementation, as the table that would force it."""
    return encode(implementation, IMPLEMENTATION, lenient=True)


def _report(program: Program, target: Target, compiled: bool) -> dict[str, Any]:
    config, chosen = program.config, choices(program.config.implementation)
    forced = choices(forced_for(config.blueprint, target.name))
    report = {
        "routine": config.routine,
        "implementation": chosen,
        "inferred": [path for path, _ in _leaves(chosen) if path not in dict(_leaves(forced))],
        "stage": {"queries": config.stage_config.queries.size, "keys": config.stage_config.keys.size},
        **_budgets(program.main, target, compiled, config.schedule_config.resident_cubes),
        "workspace_bytes": program.workspace_bytes,
    }
    if config.blueprint.score:
        report["score"] = {
            name: _work(program.main.terms[key]) for key, name in _EACH.items() if key in program.main.terms
        }
    if program.backward is not None:
        report["backward"] = {each.name: _budgets(each, target, compiled) for each in program.backward.kernels}
    return report


def _work(work: Work) -> dict[str, Any]:
    places = (f"{os.path.basename(each.file)}:{each.line}" for each in work.lines if not each.file.startswith(_CALLERS))
    reads = [name.partition("input_")[2] or "a captured tensor" for name in work.reads]
    return {"operations": work.operations, "reads": reads, "lines": list(dict.fromkeys(places))}


def _static(traced: Passes) -> dict[str, Any]:
    passes = {name: PassReport.of(each, traced.call.signature) for name, each in traced.passes.items()}
    return {
        "kernels": [kernel for each in passes.values() for kernel in each.kernels],
        "useful": {name: each.useful for name, each in passes.items() if each.useful is not None},
    }


def _budgets(kernel: EmittedKernel, target: Target, compiled: bool, resident_cubes: int = 1) -> dict[str, Any]:
    if target.vendor == "cpu":
        return {}
    budgets = {
        "planes": {"used": kernel.block // target.plane_size, "budget": target.max_planes},
        "shared_bytes": {"used": kernel.shared_bytes, "budget": target.shared_bytes},
    }
    share = target.processor_registers // (kernel.block * resident_cubes)
    return budgets | ({"registers": _registers(kernel, min(target.unit_registers, share))} if compiled else {})


def _registers(kernel: EmittedKernel, budget: int) -> dict[str, Any]:
    try:
        resources = kernel.compile().resources
    except Unavailable as error:
        return {"used": None, "budget": budget, "reason": str(error)}
    return {"used": resources.registers, "budget": budget, "spills": resources.spills}


def _leaves(table: dict[str, Any], place: str = "") -> Iterator[tuple[str, Any]]:
    """Each single choice, by its dotted path. A component is one choice."""
    for key, value in table.items():
        if isinstance(value, dict) and "kind" not in value:
            yield from _leaves(value, f"{place}{key}.")
        else:
            yield place + key, value


def _print_mathematics(blueprint: Blueprint) -> None:
    tables = {"state": {"kind": "softmax"}} | encode(blueprint, BLUEPRINT, lenient=True)
    print(title(blueprint))
    print_columns((key, inline(tables[key])) for key in _MATHEMATICS if key in tables)


def _print_target(heading: str, report: dict[str, Any]) -> None:
    print(f"\n{heading}")
    if "error" in report:
        print_columns([("refused", report["error"])])
        return
    # Sizes of one level, or roles of the precision, share a line if they came from the same place.
    lines: dict[tuple[str, str], Any] = {("routine", "inferred"): report["routine"]}
    for path, value in _leaves(report["implementation"]):
        origin, (table, _, key) = "inferred" if path in report["inferred"] else "forced", path.rpartition(".")
        if path == "routine":
            del lines["routine", "inferred"]
        if table:
            lines.setdefault((table, origin), {})[key] = value
        else:
            lines[key, origin] = value
    rows = [(path, origin, inline(value)) for (path, origin), value in lines.items()]
    rows.append(("one step", "", "{queries} queries x {keys} keys".format(**report["stage"])))
    print_columns([*rows, *((name, "", text) for name, text in _budget_rows(report))])
    if "score" in report:
        print("  the score functions, going forward")
        print_columns(((f"for each {name}", _describe(work)) for name, work in report["score"].items()), 4)
    for name, budgets in report.get("backward", {}).items():
        print(f"  backward kernel {name}")
        print_columns(_budget_rows(budgets), 4)
    for entry in report.get("kernels", ()):
        print(f"  static counts of {entry['name']}")
        print_columns(static_rows(entry), 4)
    for name, share in report.get("useful", {}).items():
        print(f"  the {name} pass does useful matrix work in {share:.0%} of its loops' cycles; modelled, not timed")


def _describe(work: dict[str, Any]) -> str:
    parts = [f"{work['operations']} operation{'s' * (work['operations'] != 1)}", *(f"reads {x}" for x in work["reads"])]
    return ", ".join(parts) + (f" ({', '.join(work['lines'])})" if work["lines"] else "")


def _budget_rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    names = [name for name in ("planes", "shared_bytes", "registers") if name in report]
    return [(name.replace("_", " "), _against_budget(report[name])) for name in names]


def _against_budget(entry: dict[str, Any]) -> str:
    if entry["used"] is None:
        return f"not counted: {entry['reason']}"
    spills = f", {entry['spills']} spilled" if "spills" in entry else ""
    return f"{entry['used']} of {entry['budget']} ({entry['used'] / entry['budget']:.0%}){spills}"

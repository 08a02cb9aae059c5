"""What a manifest says of a pass's tensors and scalars, and of the calls that its kernels serve."""

from collections.abc import Iterator, Sequence
from typing import Any

from attnkit.backends.signature import signature
from attnkit.blueprint.blueprint import inputs_of
from attnkit.blueprint.expansion import LONGEST_STAGE
from attnkit.cli.export.rules import Rule, rule_of, size
from attnkit.cli.passes import Passes
from attnkit.dsl import Kernel, ir
from attnkit.ops.call import LONGEST_SEQUENCE

_NARROW_BYTES = 2**31 - 2**16
_FEW_QUERIES = 4
_ROWS_OF_QUERIES = ("output", "attended", "lse", "saved_", "query_gradient")
_ROWS_OF_KEYS = ("value", "key_gradient")
_OPTIONAL = {"forward": ("lse", "attended", "saved_"), "backward": ("lse_gradient",)}
_BATCH, _HEADS, _QUERIES = (size("query", dim) for dim in range(3))
_KV_HEADS, _KEYS = size("key", 1), size("key", 2)


class Operands:
    """The parts of one pass's manifest that its kernels share."""

    def __init__(self, passes: Passes, name: str) -> None:
        self._passes, self._name = passes, name
        self._kernels: Sequence[Kernel] = passes.kernels[name]
        self._workspaces = {name: each for kernel in self._kernels for name, each in kernel.workspaces.items()}
        roots = [kernel.cubes for kernel in self._kernels if kernel.cubes]
        roots += [each for workspace in self._workspaces.values() for each in workspace.shape]
        self._nodes = [*(node for kernel in self._kernels for node in ir.walk(kernel.body)), *ir.ancestors(roots)]
        used = {each.source for kernel in self._kernels for each in signature(kernel)}
        used |= {"query", "key", *(node.attrs["tensor"].name for node in self._nodes if node.op == "size")}
        self._specs: dict[str, list[ir.TensorSpec]] = {}
        for kernel in self._kernels:
            for spec in kernel.tensors.values():
                if spec.name in used and spec.name not in self._workspaces:
                    self._specs.setdefault(spec.name, []).append(spec)

    def tensors(self) -> list[dict[str, Any]]:
        """Operands come first, so that a size rule names only tensors before its own."""
        given = [name for name in self._passes.call.views if name in self._specs and name != "output"]
        totals_last = sorted(self._specs, key=lambda name: name.startswith("total_"))
        return [self._tensor(name) for name in dict.fromkeys([*given, *totals_last])]

    def _tensor(self, name: str) -> dict[str, Any]:
        specs = self._specs[name]
        ops = {node.op for node in self._nodes if "tensor" in node.attrs and node.attrs["tensor"].name == name}
        follows = self._follows(name, len(specs[0].shape))
        return {
            "name": name,
            "dtype": specs[0].dtype.name,
            "element_bytes": specs[0].dtype.bytes,
            "access": "write" if "store" in ops else "add" if "atomic_add" in ops else "read",
            "optional": name.startswith(_OPTIONAL[self._name]),
            "shape": [
                fixed if fixed is not None else follows[dim] if dim < len(follows) else None
                for dim, fixed in enumerate(specs[0].shape)
            ],
            "unit_stride": any(spec.unit_stride for spec in specs),
            "alignment": max(spec.alignment for spec in specs),
        }

    def _follows(self, name: str, rank: int) -> list[Rule]:
        """The leading sizes that other tensors decide."""
        if name.startswith("total_") and (source := name.removeprefix("total_")) in self._specs:
            return [size(source, dim) for dim in range(len(self._specs[source][0].shape))]
        if (source := name.removeprefix("total_")).startswith("input_"):
            known = {"batch": _BATCH, "heads": _HEADS, "queries": _QUERIES, "keys": _KEYS}
            wanted = inputs_of(self._passes.config.blueprint).get(source.removeprefix("input_"))
            return [known[dim] for dim in (wanted and wanted.dims) or ()]
        if name.startswith(_ROWS_OF_QUERIES):
            return [_BATCH, _HEADS, _QUERIES]
        if name.startswith(_ROWS_OF_KEYS):
            return [size("key", dim) for dim in range(3)]
        return {"key": [_BATCH], "seed": [1]}.get(name, [])

    def scalars(self) -> list[dict[str, Any]]:
        entries = {}
        for node in (each for each in self._nodes if each.op == "scalar"):
            name, (low, high) = node.attrs["name"], node.attrs["bounds"]
            entries[name] = {
                "name": name,
                "dtype": node.dtype.name,
                "low": low,
                "high": high,
                "rule": ["max", ["floordiv", _HEADS, _KV_HEADS], 1] if name == "group" else None,
                "default": self._passes.call.scalars[name] if name == "scale" else None,
            }
        return list(entries.values())

    def workspaces(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "dtype": each.tensor.dtype.name,
                "element_bytes": each.tensor.dtype.bytes,
                "shape": [rule_of(node) for node in each.shape],
                "zeroed": each.zeroed,
            }
            for name, each in self._workspaces.items()
        ]

    def requirements(self) -> list[dict[str, Any]]:
        return [{"rule": rule, "message": message} for rule, message in self._requirements()]

    def _requirements(self) -> Iterator[tuple[Rule, str]]:
        whole_groups = ["eq", ["mul", ["floordiv", _HEADS, _KV_HEADS], _KV_HEADS], _HEADS]
        yield whole_groups, "the key's heads must divide the query's"
        longest = ["max", ["max", _QUERIES, _KEYS], ["floordiv", ["mul", ["mul", _BATCH, _HEADS], _QUERIES], 2]]
        limit = f"a call takes sequences of up to {LONGEST_SEQUENCE} tokens, and twice that many rows of queries"
        yield ["le", longest, LONGEST_SEQUENCE], limit
        if self._passes.call.signature.few_queries:
            yield ["le", _QUERIES, _FEW_QUERIES], f"these kernels decode, and take at most {_FEW_QUERIES} queries"
        for name, specs in self._specs.items():
            if any(spec.narrow for spec in specs) and len(specs[0].shape) == 4:
                reach = ["mul", ["stride", name, 2], ["min", size(name, 2), LONGEST_STAGE]]
                rule = ["lt", ["mul", reach, specs[0].dtype.bytes], _NARROW_BYTES]
                yield rule, f"{LONGEST_STAGE} consecutive tokens of {name} must lie within 2 GiB"

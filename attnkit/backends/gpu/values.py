"""One element of a tile, as a C expression."""

from __future__ import annotations

import linecache
import re
from collections.abc import Sequence

from attnkit._errors import Unavailable
from attnkit.backends.gpu.code import Code, identifier
from attnkit.backends.gpu.dialect import C_TYPES, HALVES, Dialect
from attnkit.backends.gpu.indices import Counter, Index, UnitPart, each_register, register_part, shifted
from attnkit.backends.gpu.placement import Placement, is_digits
from attnkit.backends.gpu.rounding import before_masking, fits_upper_half, is_only_multiplied
from attnkit.backends.gpu.spelling import joined_bytes, literal, memory_type, total
from attnkit.backends.gpu.storage import Storage
from attnkit.backends.signature import Argument, argument_of
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.layout import Axis
from attnkit.targets import DType, Feature, Target

_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_ON_INTEGERS = {
    "min": "a < b ? a : b",
    "max": "a > b ? a : b",
    "floordiv": "b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0))",
    "mod": "b == 0 ? 0 : a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0)",
}
_DIVIDE = """// The estimate is at most one too small, since a < 2^31.
AK_DEVICE int ak_divide(u32 a, u32 b, u32 inverse) {
  const u32 estimate = %s;
  return estimate + (a - estimate * b >= b);
}"""


def parameter_name(argument: Argument) -> str:
    """The name of a kernel parameter. The offset keeps apart users' names that clean up alike."""
    detail = {"pointer": "data", "tensor_map": "map", "stride": f"stride{argument.dim}", "size": f"size{argument.dim}"}
    stem = f"{argument.source}_{detail.get(argument.kind, argument.kind)}"
    plain = argument.kind != "tensor_map" and identifier(stem) == stem
    return stem if plain else f"{identifier(stem)}_at{argument.offset}"


def unsupported(node: Node, target: Target) -> Unavailable:
    """The error for an operation in a type that GPU kernels do not compute in."""
    return Unavailable(
        f"{node.origin.file}:{node.origin.line}: {target} kernels have no {node.op} in {node.dtype}. "
        "Convert the value or the tensor to float32."
    )


class Values:
    """Knows where every node's elements are, and how to compute those that are stored nowhere."""

    def __init__(self, kernel: ir.Kernel, arguments: Sequence[Argument], dialect: Dialect) -> None:
        self.kernel, self.dialect = kernel, dialect
        self.code: Code = dialect.code
        self.placement = Placement(kernel)
        self.storage: dict[Node, Storage] = {}
        self.words: dict[Node, str] = {}
        """Loads of 8-bit floats, also kept four to a word, as the instruction that widens them reads them."""
        self.inverses: dict[Node, str] = {}
        """For divisors that a loop does not change: 2³² − 1 divided by them."""
        self.planes = kernel.planes
        """The planes that run the code being written."""
        products = (node.attrs["product"] for node in self.placement.order if node.op == "product")
        self._in_words = {each.instruction.dtype for each in products if each.instruction}
        # Taking a load's bytes apart, to carry them round a loop, would wait for it.
        carried = (node.dtype for node in self.placement.order if node.op == "variable" and node.axes)
        self._in_words |= {dtype for dtype in carried if dtype.is_integer}
        self._parameters = {(a.kind, a.source, a.dim, a.tensor_map): parameter_name(a) for a in arguments}

    def parameter(self, argument: Argument) -> str:
        return self._parameters[argument.kind, argument.source, argument.dim, argument.tensor_map]

    def allocate(self, node: Node) -> Storage:
        """Name a node's array after the Python variable that its line assigns to."""
        if self.code.strip and self.code.strip[1].start:
            return self.storage[node]
        target = re.match(r"\s*(?:for )?(\w+) (?:=|in) ", linecache.getline(node.origin.file, node.origin.line))
        stem = node.attrs.get("name") or (target[1] if target else node.op)
        self.storage[node] = self.array(stem, node.dtype, node.axes)
        return self.storage[node]

    def array(self, stem: str, dtype: DType, axes: tuple[Axis, ...]) -> Storage:
        """A new array, not yet declared."""
        return Storage(self.code.fresh(stem), dtype, axes, dtype in self._in_words or dtype.float8 is not None)

    def fill(self, storage: Storage, node: Node, *, computing: bool = False) -> None:
        """Write all of a node's elements into an array; `computing` if that array is the node's own."""
        last = storage.axes[-1] if storage.axes else None
        if not storage.packed:
            with each_register(self.code, storage.axes) as index:
                value = self._compute(node, index) if computing else self.element(node, index)
                self.code.line(f"{storage.entry(index)} = {value};")
            return
        if last and storage.per_word == 4:
            with each_register(self.code, storage.axes, {last.name: 4}) as index:
                run = shifted(index, last, 4)
                word = self._compute_bytes(node, run) if computing else self.byte_word(node, run)
                self.code.line(f"{storage.entry(index)} = {word};")
            return
        with each_register(self.code, storage.axes, {last.name: 2} if last else None) as index:
            high = index
            if last and last.registers > 1:
                high = shifted(index, last, 2)[1]
                if last.registers % 2:  # the last word's upper half repeats the first element
                    high = {**index, last.name: Counter(variable=f"({high[last.name]} % {last.registers})")}
            word = self._compute_word(node, index, high) if computing else self.word(node, index, high)
            self.code.line(f"{storage.entry(index)} = {word};")

    def element(self, node: Node, index: Index) -> str:
        """An element; a 16-bit float comes widened."""
        if node in self.storage:
            return self.stored_element(self.storage[node], index)
        if node.dtype in HALVES and node.op != "identity":
            return self.dialect.widen(node.dtype, self.word(node, index, index), "0")
        return self._compute(node, index)

    def stored_element(self, storage: Storage, index: Index) -> str:
        entry = storage.entry(index)
        if storage.per_word == 4:
            return f"({C_TYPES[storage.dtype]})({entry} >> 8 * ({storage.slot(index)}))"
        return self.dialect.widen(storage.dtype, entry, storage.slot(index)) if storage.packed else entry

    def word(self, node: Node, low: Index, high: Index) -> str:
        """Two 16-bit elements in one word."""
        storage = self.storage.get(node)
        return self.stored_word(storage, low, high) if storage else self._compute_word(node, low, high)

    @staticmethod
    def stored_word(storage: Storage, low: Index, high: Index) -> str:
        if storage.is_word(low, high):
            return storage.entry(low)
        return f"ak_permute({storage.entry(low)}, {storage.slot(low)}, {storage.entry(high)}, {storage.slot(high)})"

    def byte_word(self, source: Node | Storage, indices: Sequence[Index]) -> str:
        """Up to four 8-bit elements in one word."""
        if isinstance(source, Node) and source not in self.storage:
            return self._compute_bytes(source, indices)
        storage = self.storage[source] if isinstance(source, Node) else source
        if storage.per_word < 4 or len(indices) < 4 or not all(storage.slot(each).isdigit() for each in indices):
            return joined_bytes([self.stored_element(storage, index) for index in indices])
        if storage.is_word(*indices):
            return storage.entry(indices[0])
        # Each pair also fetches its neighbours' bytes, which the compiler then shares: a transposition of four words
        # takes eight instructions.
        halves = []
        for low, high in (indices[:2], indices[2:]):
            a, b = int(storage.slot(low)), int(storage.slot(high))
            places = [a & 2, 4 + (b ^ a & 1), a | 1, 4 + (b ^ ~a & 1)]
            halves += [self.dialect.select_bytes(storage.entry(low), storage.entry(high), places), str(a & 1)]
        return f"ak_permute({', '.join(halves)})"

    def _compute_bytes(self, node: Node, indices: Sequence[Index]) -> str:
        if node.op in ("identity", "detach"):
            return self.byte_word(node.args[0], indices)
        if node.dtype.float8:
            floats = [self.element(node.args[0], index) for index in indices]
            return self.dialect.pack_bytes(node.dtype, floats + ["0.0f"] * (4 - len(floats)))
        return joined_bytes([self._compute(node, index) for index in indices])

    def for_memory(self, source: Node | Storage, indices: Sequence[Index]) -> str:
        """Elements side by side, as a value of `memory_type`."""
        dtype = source.dtype
        if dtype in HALVES:
            pairs = zip(indices[::2], indices[1::2] or indices, strict=True)
            words = [self.word(source, *p) if isinstance(source, Node) else self.stored_word(source, *p) for p in pairs]
        elif dtype.bytes == 1:
            words = [self.byte_word(source, indices[start : start + 4]) for start in range(0, len(indices), 4)]
        else:
            words = [self.element(source, i) if isinstance(source, Node) else source.entry(i) for i in indices]
            words = [f"ak_bits({word})" if dtype is DType.float32 else word for word in words]
        kind = memory_type(dtype, len(indices))
        if len(words) == 1:
            return words[0] if kind == "u32" and dtype.is_float else f"({kind}){words[0]}"
        return f"({kind}{{{', '.join(word if dtype.is_float else f'(u32){word}' for word in words)}}})"

    def linear(self, node: Node, index: Index, sign: str = "+") -> tuple[list[str], list[str]]:
        """An integer as signed terms: those that unrolling makes constant, and the rest."""
        if is_digits(node) and node not in self.storage:
            axis = node.axes[0]
            parts = register_part(axis, index[axis.name]), UnitPart.of(axis).text(self.code, axis.name)
            if node.op != "iota":
                step = f"{'/' if node.op == 'floordiv' else '%'} {node.args[1].attrs['value']}"
                parts = f"({parts[0]}) {step}", f"({parts[1]} {step})"
            return [f"{sign} ({parts[0]})"] * (parts[0] != "0"), [f"{sign} {parts[1]}"] * (parts[1] != "0")
        if node not in self.placement.affine or node in self.storage:
            terms = [f"{sign} {self.element(node, index)}"]
            return (terms * bool(node.attrs["value"]), []) if node.op == "const" else ([], terms)
        flipped = "-" if sign == "+" else "+"
        signs = {"sub": (sign, flipped), "neg": (flipped,)}.get(node.op, (sign, sign))
        split = [self.linear(arg, index, each) for arg, each in zip(node.args, signs, strict=False)]
        return [term for part in split for term in part[0]], [term for part in split for term in part[1]]

    def _compute_word(self, node: Node, low: Index, high: Index) -> str:
        source = node.args[0]
        if node.op != "cast":
            return self.word(source, low, high)
        if node.dtype is DType.bfloat16 and (whole := self._before_truncation(source)):
            return f"ak_permute(ak_bits({self.element(whole, low)}), 1, ak_bits({self.element(whole, high)}), 1)"
        weights = node.loose and is_only_multiplied(self.placement, node)
        return self.dialect.pack(node.dtype, self.element(source, low), self.element(source, high), weights=weights)

    def _before_truncation(self, node: Node) -> Node | None:
        """If a float's lower half is clear, so that nothing is left to round: a value with its upper half."""
        whole = before_masking(node)
        if whole is not None and whole in self.storage and whole.op != "read" and whole.dtype is DType.float32:
            return whole
        cheaper = whole is not None or Feature.PACKED_BFLOAT16 not in self.kernel.target.features
        return node if cheaper and fits_upper_half(node) else None

    def _compute(self, node: Node, index: Index) -> str:
        op, dtype = node.op, node.dtype
        if dtype is DType.float64:
            raise unsupported(node, self.kernel.target)
        if op == "const":
            return literal(node.attrs["value"], dtype)
        if op == "cube_index":
            return self.dialect.cube_index
        if argument := argument_of(node):
            return self.parameter(argument)
        if node in self.placement.affine and node not in self.storage:
            constant, rest = self.linear(node, index)
            return total(rest + constant)
        if dtype.float8:
            return f"(u8){self._compute_bytes(node, [index])}"
        if op in ir.FLOAT8:
            return self._widen_float8(node, index)
        if special := self._on_coordinates(node, index):
            return special
        args = [self.element(arg, index) for arg in node.args]
        if op in _INFIX:
            return f"({args[0]} {_INFIX[op]} {args[1]})"
        if op in ("identity", "detach") or (op == "cast" and node.args[0].dtype in HALVES):
            return args[0]
        if op == "select":
            return f"({args[0]} ? {args[1]} : {args[2]})"
        if op in ("neg", "not"):
            return f"({'-' if op == 'neg' else '!' if dtype is DType.bool else '~'}{args[0]})"
        if op == "bitcast" and dtype.is_float != node.args[0].dtype.is_float:
            return f"ak_float({args[0]})" if dtype.is_float else f"({C_TYPES[dtype]})ak_bits({args[0]})"
        if op in ("cast", "bitcast"):
            return f"({C_TYPES[dtype]}){args[0]}"
        if dtype.is_float:
            loose = node.loose or "approximate" in node.attrs
            return self.dialect.function(op, args, loose=loose, rough=node.loose and self.kernel.half_precision)
        return self._on_integers(node, args)

    def _widen_float8(self, node: Node, index: Index) -> str:
        """The instruction takes two codes, so neighbours write the same call, which the compiler makes once."""
        codes, storage = node.args[0], self.storage.get(node.args[0])
        word, at = f"(u8){self.element(codes, index)}", "0"
        if storage and codes in self.words:
            at = f"({storage.position(index)})"
            word = f"{self.words[codes]}[{at} / 4]"
        elif storage and storage.packed:
            word, at = storage.entry(index), f"({storage.slot(index)})"
        return self.dialect.widen_float8(node.op, word, at)

    def _on_coordinates(self, node: Node, index: Index) -> str | None:
        """Keep the part of a coordinate that differs between registers as an immediate operand."""
        affine = self.placement.affine
        if node.op in ir.COMPARISONS and any(arg in affine for arg in node.args) and not node.attrs.get("wraps"):
            left, right = node.args
            rest = self.linear(left, index)[1] + self.linear(right, index, "-")[1]
            constant = self.linear(left, index, "-")[0] + self.linear(right, index)[0]
            if all(arg in affine or (arg.op != "const" and not arg.axes) or abs(arg.low) < 2**30 for arg in node.args):
                return f"({total(rest)} {_INFIX[node.op]} {total(constant)})"
        if node.op == "shr" and is_digits(node.args[1]):  # registers that share a word then test its bits in place
            constant, rest = self.linear(node.args[1], index)
            return f"({self.element(node.args[0], index)} >> {total(rest)} >> {total(constant)})"
        if node.op == "cast" and node.dtype is DType.float32 and self.kernel.half_precision:
            source = node.args[0]
            absolute = source.op == "abs" and source not in self.storage
            inner = source.args[0] if absolute else source
            # Large parts would be rounded before they cancel.
            if inner in affine and not inner.attrs.get("wraps") and self._offset(inner) < 2**20:
                constant, rest = self.linear(inner, index)
                value = f"((float){total(rest)} + (float){total(constant)})"
                return self.dialect.function("abs", [value], loose=False, rough=False) if absolute else value
        return None

    def _offset(self, node: Node) -> int:
        """A bound on the literal numbers that `linear` counts among a sum's constant terms."""
        if node.op == "const":
            return abs(node.attrs["value"])
        return sum(map(self._offset, node.args)) if node in self.placement.affine and not is_digits(node) else 0

    def _on_integers(self, node: Node, args: list[str]) -> str:
        op, kind = node.op, C_TYPES[node.dtype]
        if op == "abs":
            op, args = "max", [args[0], f"-{args[0]}"]
        elif op in ("floordiv", "mod") and node.args[0].low >= 0 and node.args[1].low >= 0:
            unsigned = "u64" if node.dtype is DType.int64 else "u32"
            divisor = args[1] if node.args[1].low > 0 else f"({args[1]} + !{args[1]})"
            if node.args[1] in self.inverses and node.dtype is DType.int32:
                high = "(u64)a * inverse >> 32" if self.kernel.target.vendor == "amd" else "__umulhi(a, inverse)"
                divide = self.code.helper("ak_divide", _DIVIDE % high)
                quotient = f"{divide}({args[0]}, {divisor}, {self.inverses[node.args[1]]})"
                return quotient if op == "floordiv" else f"({args[0]} - {quotient} * {divisor})"
            return f"({kind})(({unsigned}){args[0]} {'/' if op == 'floordiv' else '%'} ({unsigned}){divisor})"
        return self.integer_function(op, node.dtype, args)

    def integer_function(self, op: str, dtype: DType, args: Sequence[str]) -> str:
        definition = f"template <class T> AK_DEVICE T ak_{op}(T a, T b) {{ return {_ON_INTEGERS[op]}; }}"
        return f"{self.code.helper(f'ak_{op}', definition)}<{C_TYPES[dtype]}>({', '.join(args)})"

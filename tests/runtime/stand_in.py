"""Builds a shared library with a driver's C prototypes, whose functions are the methods of a Python object."""

import ctypes
from pathlib import Path

from attnkit.runtime.compilers import toolchain

_TYPES = {"int": ctypes.c_int, "unsigned": ctypes.c_uint, "long": ctypes.c_long, "void*": ctypes.c_void_p}
LAUNCH = "int(void*,unsigned,unsigned,unsigned,unsigned,unsigned,unsigned,unsigned,void*,void*,void*)"


class StandIn:
    def __init__(self, path: Path, prototypes: dict[str, str]) -> None:
        self.path, self.driver, self._callbacks = path, None, []
        signatures = {
            name: text.rstrip(")").replace("(", ",").rstrip(",").split(",") for name, text in prototypes.items()
        }
        lines = []
        for name, (result, *parameters) in signatures.items():
            names = [f"p{place}" for place in range(len(parameters))]
            declared = ", ".join(map(" ".join, zip(parameters, names, strict=True))) or "void"
            lines.append(f"{result} (*{name}_method)({declared});")
            lines.append(f"{result} {name}({declared}) {{ return {name}_method({', '.join(names)}); }}")
        (path.parent / "stand_in.c").write_text("\n".join(lines))
        command = [toolchain.zig(), "cc", "-shared", "-nostdlib", "-O1", "stand_in.c", "-o", path.name]
        toolchain.run(command, path.parent, "the stand-in")
        library = ctypes.CDLL(str(path))
        for name, types in signatures.items():
            callback = ctypes.CFUNCTYPE(*map(_TYPES.get, types))(
                lambda *values, n=name: getattr(self.driver, n)(*values)
            )
            self._callbacks.append(callback)
            ctypes.c_void_p.in_dll(library, f"{name}_method").value = ctypes.cast(callback, ctypes.c_void_p).value


def answer(address: int, value: int, kind: type = ctypes.c_void_p) -> int:
    """Fill an output parameter, and report success."""
    kind.from_address(address).value = value
    return 0


def swap(address: int, value: int) -> int:
    """Exchange an int with `value`."""
    cell = ctypes.c_int.from_address(address)
    cell.value, previous = value, cell.value
    return previous

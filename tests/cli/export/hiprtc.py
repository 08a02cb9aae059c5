"""Compiles a HIP file with the hipRTC library that is named. A program of its own, because hipRTC can crash."""

import ctypes
import sys
from pathlib import Path

if __name__ == "__main__":
    path, source, output, *flags = sys.argv[1:]
    library, program, size = ctypes.CDLL(path), ctypes.c_void_p(), ctypes.c_size_t()

    def fetch(product):
        getattr(library, f"hiprtcGet{product}Size")(program, ctypes.byref(size))
        contents = ctypes.create_string_buffer(size.value + 1)
        getattr(library, f"hiprtcGet{product}")(program, contents)
        return contents.raw[: size.value]

    if library.hiprtcCreateProgram(ctypes.byref(program), Path(source).read_bytes(), b"kernel.hip", 0, None, None):
        sys.exit("hiprtcCreateProgram failed")
    if library.hiprtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*map(str.encode, flags))):
        sys.exit(fetch("ProgramLog").decode(errors="replace"))
    Path(output).write_bytes(fetch("Code"))

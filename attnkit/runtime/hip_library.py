"""Finds the HIP runtime that PyTorch calls. Any other copy knows none of its streams or memory."""

import ctypes

from attnkit._errors import Unavailable
from attnkit.runtime.process import loaded_libraries

_RTLD_DI_LINKMAP = 2


class _LinkMap(ctypes.Structure):
    """The public part of the loader's record of a library, from <link.h>. The records are chained in load order."""

    _fields_ = [(name, ctypes.c_void_p) for name in ("l_addr", "l_name", "l_ld", "l_next", "l_prev")]


def runtime_of(client: str) -> ctypes.CDLL:
    """The libamdhip64 to which the loader bound the library at the path `client`, which is already loaded."""
    runtimes = [ctypes.CDLL(str(path)) for path in loaded_libraries("libamdhip64")]
    if not runtimes:
        raise Unavailable("libamdhip64 is not loaded in this process. Install a ROCm build of PyTorch, on Linux.")
    if len(runtimes) == 1:
        return runtimes[0]
    # The loader looks among the global libraries of that moment, and then among the client's own dependencies.
    caller, process = ctypes.CDLL(client), ctypes.CDLL(None)
    found = [each for each in runtimes if _launcher(each) == _launcher(process) and _precedes(each, caller)]
    found += [each for each in runtimes if _launcher(each) == _launcher(caller)]
    if not found:
        paths = " and ".join(each._name for each in runtimes)
        raise Unavailable(f"{paths} are loaded, and PyTorch calls none of them. Install a ROCm build of PyTorch.")
    return found[0]


def _launcher(scope: ctypes.CDLL) -> int | None:
    """The address of the launch function that a library, or one of its dependencies, defines."""
    return ctypes.cast(getattr(scope, "hipModuleLaunchKernel", 0), ctypes.c_void_p).value


def _precedes(first: ctypes.CDLL, second: ctypes.CDLL) -> bool:
    """Whether `first` was loaded before `second`."""
    record, wanted = _link_map(first), _link_map(second)
    while record and record != wanted:
        record = _LinkMap.from_address(record).l_next
    return record == wanted


def _link_map(library: ctypes.CDLL) -> int | None:
    record = ctypes.c_void_p()
    ctypes.CDLL(None).dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(record))
    return record.value

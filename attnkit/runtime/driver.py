"""What the CUDA and HIP drivers have in common, as seen through ctypes."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator

from attnkit._errors import LaunchError

_RELAXED_CAPTURE = 2


class Driver:
    """A library whose functions return a status.

    No prototypes are declared, since converting through them would double a launch's cost in ctypes. A Python int is
    therefore a C int, and anything wider must be passed as a ctypes value.
    """

    def __init__(self, library: ctypes.CDLL, prefix: str, describe: Callable[[int], str]) -> None:
        self.library = library
        self._prefix = prefix
        self._describe = describe

    def call(self, function: str, *arguments: object) -> None:
        """Call a function by name, and raise if it fails."""
        if status := getattr(self.library, function)(*arguments):
            raise self.error(function, status)

    def error(self, action: str, status: int) -> LaunchError:
        """The exception for a status that is not success."""
        return LaunchError(f"{action} failed with error {status}: {self._describe(status)}")

    @contextlib.contextmanager
    def outside_capture(self) -> Iterator[None]:
        """Permit calls that allocate, which would otherwise invalidate a graph that is being captured."""
        exchange, mode = f"{self._prefix}ThreadExchangeStreamCaptureMode", ctypes.c_int(_RELAXED_CAPTURE)
        self.call(exchange, ctypes.byref(mode))
        try:
            yield
        finally:
            self.call(exchange, ctypes.byref(mode))

    def mapped_word(self, allocate: str, flags: int, locate: str) -> tuple[ctypes.c_uint32, int]:
        """A zeroed word of host memory, and its address on the current device. Graphs may use it, so it is kept."""
        on_host, on_device = ctypes.c_void_p(), ctypes.c_uint64()
        with self.outside_capture():
            self.call(allocate, ctypes.byref(on_host), ctypes.c_size_t(4), flags)
            self.call(locate, ctypes.byref(on_device), on_host, 0)
        word = ctypes.cast(on_host, ctypes.POINTER(ctypes.c_uint32)).contents
        word.value = 0
        return word, on_device.value

    def load_function(self, binary: bytes, name: str) -> ctypes.c_void_p:
        """Load a kernel on the current device. It is never unloaded: a captured graph may outlive our references."""
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        with self.outside_capture():
            self.call(f"{self._prefix}ModuleLoadData", ctypes.byref(module), binary)
            self.call(f"{self._prefix}ModuleGetFunction", ctypes.byref(function), module, name.encode())
        return function

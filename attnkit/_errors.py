"""The exceptions that attnkit raises."""


class AttnkitError(Exception):
    """The base of every error that attnkit raises."""


class InvalidConfig(AttnkitError, ValueError):
    """A blueprint or component is unsound. The message names the field to change."""


class Unavailable(AttnkitError, RuntimeError):
    """A sound request that this target, or this machine, cannot run. `Attention.supports` asks without raising."""


class InvalidInput(AttnkitError, ValueError, RuntimeError):
    """The tensors or arguments of a call do not fit together. PyTorch's operators raise `RuntimeError` for that."""


class TraceError(InvalidConfig):
    """Traced code did something that a kernel cannot do, such as `if` on a score. The message gives its line."""


class CompileError(AttnkitError, RuntimeError):
    """A compiler rejected emitted source."""


class LaunchError(AttnkitError, RuntimeError):
    """A driver, the simulator or the interpreter reported a fault."""


def without_numba(error: ImportError) -> Unavailable:
    """The exception for a CPU kernel whose compiler is missing, or does not suit the installed NumPy."""
    return Unavailable(f"CPU kernels are compiled by numba, which did not load: {error}. Run: pip install -U numba")

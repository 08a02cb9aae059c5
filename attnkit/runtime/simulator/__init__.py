"""Runs emitted HIP source on the CPU, and faults wherever hardware might silently go wrong."""

import attrs

from attnkit._errors import Unavailable
from attnkit.dsl import Kernel
from attnkit.runtime.executor import Executor
from attnkit.runtime.simulator.launch import SimulatedFunction
from attnkit.targets import Target

__all__ = ["Simulator", "executor"]

_PROCESSORS = 3  # Few, so that persistent kernels go round their loops on small problems.


@attrs.frozen(cache_hash=True)
class Simulator(Executor):
    """An AMD chip whose memory is the host's. The seed decides the order of cubes, waves and lanes."""

    target: Target
    seed: int

    def processors(self) -> int:
        return _PROCESSORS

    def load(self, kernel: Kernel) -> SimulatedFunction:
        from attnkit.backends.gpu import print_kernel

        read_only = {name for name, tensor in kernel.tensors.items() if not tensor.writable}
        return SimulatedFunction(print_kernel(kernel), self.seed, read_only)


def executor(target: Target, seed: int = 0) -> Simulator:
    """The simulator of an AMD target. Those of equal targets and seeds are equal."""
    if target.vendor != "amd":
        raise Unavailable(f'simulate: only AMD targets are simulated; got {target}. Use interpret("{target}").')
    return Simulator(target, seed)

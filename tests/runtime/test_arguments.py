import math

import pytest
import torch

from attnkit._errors import InvalidInput
from attnkit.backends.signature import Argument
from attnkit.runtime.arguments import pack
from attnkit.runtime.compilers import compile_source
from attnkit.runtime.simulator.launch import SimulatedFunction
from attnkit.targets import DType
from tests.runtime.handwritten import argument_offsets, binding, hip_source, launch

ARGUMENTS = [
    Argument("stride", "x", DType.int64, dim=0),
    Argument("pointer", "out", DType.float64),
    Argument("scalar", "seed", DType.int64),
    Argument("scalar", "precise", DType.float64),
    Argument("size", "x", dim=1),
    Argument("scalar", "huge", DType.float32),
    Argument("processors"),
    Argument("cube_count"),
    Argument("scalar", "half", DType.float16),
    Argument("scalar", "flag", DType.bool),
]
NAMES = ["x_stride", "seed", "precise", "x_size", "huge", "processors", "cube_count", "half", "flag"]
BODY = "".join(f"AK_STORE(double, out + {place}, {name});" for place, name in enumerate(NAMES))
SCALARS = {"seed": -(2**40), "precise": 0.1, "huge": 1e300, "half": 1.5, "flag": True, "unused": 0}


def test_every_kind_of_argument_reaches_the_kernel():
    source, out = hip_source(BODY, ARGUMENTS), torch.zeros(len(NAMES), dtype=torch.float64)
    launch(SimulatedFunction(source, 0), 2, SCALARS, x=torch.zeros(4, 9)[:, :5], out=out)
    assert out.tolist() == [9, -(2**40), 0.1, 5, math.inf, 3, 2, 1.5, 1]


@pytest.mark.parametrize("chip", ["gfx90a", "gfx942", "gfx950"])
def test_packed_offsets_are_those_in_the_code_object(chip):
    source = hip_source(BODY, ARGUMENTS, target=chip)
    assert tuple(each.offset for each in source.arguments) == argument_offsets(compile_source(source))


def test_a_size_beyond_its_type_is_refused():
    with pytest.raises(InvalidInput, match="size of 'x' is 2147483648, beyond int32"):
        pack([Argument("size", "x")], binding(x=torch.zeros(1).expand(2**31)))

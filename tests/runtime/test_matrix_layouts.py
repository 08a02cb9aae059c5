"""The simulator and the targets state MFMA's layouts separately. Each is compared with AMD's own table."""

import json
import os
from pathlib import Path

import pytest
import torch

from attnkit.layout import Owner
from attnkit.targets import get_target
from tests.runtime.handwritten import C_TYPES, simulate

INSTRUCTIONS = [
    pytest.param(chip, instruction, id=f"{chip}-{instruction.mnemonic}")
    for chip in ("gfx90a", "gfx942", "gfx950")
    for instruction in get_target(chip).instructions
]


@pytest.fixture(scope="module")
def table():
    path = os.environ.get("ATTNKIT_AMD_LAYOUTS")
    if not path:
        pytest.skip("set ATTNKIT_AMD_LAYOUTS to the table made by AMD's matrix instruction calculator")
    return json.loads(Path(path).read_text())


def published(table, chip, instruction) -> list[torch.Tensor]:
    """For A, B and C: the [row, column] of each item of each lane."""

    def spelling(name: str) -> str:
        return name.removeprefix("v_").removesuffix("_1k").replace("_", "")

    # gfx950 keeps gfx942's instructions, and the table lists only those that it adds.
    chips = (chip, "gfx942") if chip == "gfx950" else (chip,)
    (entry,) = (
        entry
        for entry in table["instructions"]
        if entry["gfx"] in chips and spelling(entry["instruction"]) == spelling(instruction.mnemonic)
    )
    return [torch.tensor(table["layouts"][entry["layout"][operand]]["map"]) for operand in ("A", "B", "CD")]


def coordinate(digits, lane: int, item: int) -> int:
    value, weight = 0, 1
    for digit in digits:
        if digit.owner is Owner.REGISTER:
            item, place = divmod(item, digit.size)
        else:
            place = lane // digit.step % digit.size
        value, weight = value + place * weight, weight * digit.size
    return value


def declared(instruction) -> list[torch.Tensor]:
    m, n, k = instruction.shape
    operands = [
        (instruction.a_m, instruction.k, m * k),
        (instruction.k, instruction.b_n, k * n),
        (instruction.c_m, instruction.c_n, m * n),
    ]
    return [
        torch.tensor(
            [[[coordinate(axis, lane, item) for axis in axes] for item in range(size // 64)] for lane in range(64)]
        )
        for *axes, size in operands
    ]


def assert_simulator_multiplies(chip, instruction, layouts):
    m, n, k = instruction.shape
    generator = torch.Generator().manual_seed(0)
    a, b, c = (torch.randint(-50, 50, shape, generator=generator).float() for shape in ((m, k), (k, n), (m, n)))
    dealt = [matrix[layout[..., 0], layout[..., 1]] for matrix, layout in zip((a, b, c), layouts, strict=True)]
    element = "short" if instruction.mnemonic.endswith("_1k") else C_TYPES[instruction.dtype.name]
    operand = element if m * k == 64 else f"Vector<{element}, {m * k // 64}>"
    body = f"""typedef {operand} A; typedef Vector<float, {m * n // 64}> C;
      A left = AK_LOAD(A, (A*)a + unit), right = AK_LOAD(A, (A*)b + unit);
      C sum = __builtin_amdgcn_{instruction.mnemonic}(left, right, AK_LOAD(C, (C*)c + unit), 0, 0, 0);
      AK_STORE(C, (C*)c + unit, sum);"""
    dtype = getattr(torch, instruction.dtype.name)
    simulate(body, target=chip, a=dealt[0].to(dtype), b=dealt[1].to(dtype), c=dealt[2])
    assert torch.equal(dealt[2], (a @ b + c)[layouts[2][..., 0], layouts[2][..., 1]])


@pytest.mark.parametrize(("chip", "instruction"), INSTRUCTIONS)
def test_the_target_s_layouts_are_amd_s(table, chip, instruction):
    assert [each.tolist() for each in declared(instruction)] == [
        each.tolist() for each in published(table, chip, instruction)
    ]


@pytest.mark.parametrize(("chip", "instruction"), INSTRUCTIONS)
def test_the_simulator_multiplies_in_amd_s_layouts(table, chip, instruction):
    assert_simulator_multiplies(chip, instruction, published(table, chip, instruction))


@pytest.mark.parametrize("instruction", get_target("gfx950").instructions, ids=lambda each: each.mnemonic)
def test_the_simulator_multiplies_in_the_target_s_layouts(instruction):
    assert_simulator_multiplies("gfx950", instruction, declared(instruction))


def test_a_swapped_lane_digit_changes_the_product():
    instruction = get_target("gfx942").instructions[0]
    a, b, c = declared(instruction)
    with pytest.raises(AssertionError):
        assert_simulator_multiplies("gfx942", instruction, [a.view(2, 32, -1, 2).transpose(0, 1).flatten(0, 1), b, c])

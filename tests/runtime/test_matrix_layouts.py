"""The simulator and the targets state MFMA's and WMMA's layouts separately. Each is compared with AMD's own table."""

import json
import os
from pathlib import Path

import pytest
import torch

from attnkit._errors import LaunchError
from attnkit.layout import Axis, Owner
from attnkit.targets import get_target
from tests.runtime.handwritten import C_TYPES, simulate

INSTRUCTIONS = [
    pytest.param(chip, instruction, id=f"{chip}-{instruction.mnemonic}-{instruction.dtype}")
    for chip in ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
    for instruction in get_target(chip).instructions
]
# AMD's table lacks CDNA4's 8-bit instructions.
TABULATED = [each for each in INSTRUCTIONS if each.values[0] != "gfx950" or each.values[1].dtype.bytes > 1]


@pytest.fixture(scope="module")
def table():
    path = os.environ.get("ATTNKIT_AMD_LAYOUTS")
    if not path:
        pytest.skip("set ATTNKIT_AMD_LAYOUTS to the table made by AMD's matrix instruction calculator")
    return json.loads(Path(path).read_text())


def published(table, chip, instruction) -> list[torch.Tensor]:
    """For A, B and C: the [row, column] of each item of each lane."""

    def spelling(name: str) -> str:
        return name.removeprefix("v_").removesuffix("_1k").partition("_w32")[0].replace("_", "")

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
    lanes = range(32 if instruction.family == "wmma" else 64)
    pairs = (instruction.a_m, instruction.k), (instruction.k, instruction.b_n), (instruction.c_m, instruction.c_n)
    operands = [(rows, columns, Axis("", rows + columns).registers) for rows, columns in pairs]
    return [
        torch.tensor([[[coordinate(axis, lane, item) for axis in axes] for item in range(size)] for lane in lanes])
        for *axes, size in operands
    ]


def assert_simulator_multiplies(chip, instruction, layouts):
    m, n, k = instruction.shape
    generator = torch.Generator().manual_seed(0)
    limit, sums = 8 if instruction.dtype.float8 else 50, instruction.sums.name
    a, b, c = (torch.randint(-limit, limit, shape, generator=generator).float() for shape in ((m, k), (k, n), (m, n)))
    dealt = [matrix[layout[..., 0], layout[..., 1]] for matrix, layout in zip((a, b, c), layouts, strict=True)]
    (lanes, items), results = dealt[0].shape, dealt[2].shape[1]
    element = "short" if "bf16_" in instruction.mnemonic else C_TYPES.get(instruction.dtype.name)
    operand = element if items == 1 else f"Vector<{element}, {items}>"
    modifiers = ", 0, 0, 0" * (instruction.family == "mfma")
    left, right = (each.to(getattr(torch, instruction.dtype.name)) for each in dealt[:2])
    if instruction.dtype.bytes == 1:
        operand, left, right = (
            "i64" if items == 8 else f"Vector<int, {items // 4}>",
            *(x.view(torch.int32) for x in (left, right)),
        )
    if "scale" in instruction.mnemonic:
        modifiers = f", {int('e5m2' in instruction.dtype.name)}" * 2 + ", 0, 127" * 2
    body = f"""typedef {operand} A; typedef Vector<{C_TYPES[sums]}, {results}> C;
      A left = AK_LOAD(A, (A*)a + unit), right = AK_LOAD(A, (A*)b + unit);
      C sum = __builtin_amdgcn_{instruction.mnemonic}(left, right, AK_LOAD(C, (C*)c + unit){modifiers});
      AK_STORE(C, (C*)c + unit, sum);"""
    total = dealt[2].to(getattr(torch, sums))
    simulate(body, target=chip, units=lanes, a=left, b=right, c=total)
    assert torch.equal(total.float(), (a @ b + c)[layouts[2][..., 0], layouts[2][..., 1]])


@pytest.mark.parametrize(("chip", "instruction"), TABULATED)
def test_the_target_s_layouts_are_amd_s(table, chip, instruction):
    assert [each.tolist() for each in declared(instruction)] == [
        each.tolist() for each in published(table, chip, instruction)
    ]


@pytest.mark.parametrize(("chip", "instruction"), TABULATED)
def test_the_simulator_multiplies_in_amd_s_layouts(table, chip, instruction):
    assert_simulator_multiplies(chip, instruction, published(table, chip, instruction))


@pytest.mark.parametrize(
    ("chip", "instruction"), [each for each in INSTRUCTIONS if each.id[:5] not in ("gfx90", "gfx94")]
)
def test_the_simulator_multiplies_in_the_target_s_layouts(chip, instruction):
    assert_simulator_multiplies(chip, instruction, declared(instruction))


def test_rdna3_operands_must_repeat_in_both_halves_of_a_wave():
    instruction = get_target("gfx1100").instructions[0]
    a, b, c = declared(instruction)
    with pytest.raises(LaunchError, match="lanes 0 and 16 give a matrix instruction different operands"):
        assert_simulator_multiplies("gfx1100", instruction, [torch.cat([a[:16], a[16:].flip(0)]), b, c])


def test_a_swapped_lane_digit_changes_the_product():
    instruction = get_target("gfx942").instructions[0]
    a, b, c = declared(instruction)
    with pytest.raises(AssertionError):
        assert_simulator_multiplies("gfx942", instruction, [a.view(2, 32, -1, 2).transpose(0, 1).flatten(0, 1), b, c])

"""WMMA, with keys and values staged through registers."""

from collections.abc import Iterator

from attnkit.blueprint import Blueprint, Implementation, Proposal, Scope, register_routine
from attnkit.components.routines._common import USUAL, matrix_instruction, narrowest_backward, widest_head
from attnkit.components.stage.attention import PartitionedStage, Place
from attnkit.components.stage.gradient import GradientStage
from attnkit.layout import Axis
from attnkit.traits import Pass, Request

_FOR_TILES = 180
"""Of a unit's 256 registers. Addresses, fragments and the running state take the rest."""
_WIDEST = 768


class _Rdna:
    name = "rdna"
    priority = 12
    scope = Scope(vendors=["amd"], oldest="gfx1100")

    def decline(self, request: Request, forced: Implementation, blueprint: Blueprint) -> str | None:
        instruction = matrix_instruction(request, forced)
        if isinstance(instruction, str):
            return instruction
        if forced.tile is None and widest_head(request) > _WIDEST:
            return "the 16 keys and values of one matrix tile, padded, do not fit in shared memory"
        return None if instruction.family == "wmma" else "the target has no WMMA"

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
        for place, planes, columns in _choices(request, operands=1):
            yield USUAL.replace(stage=PartitionedStage(query=place), planes=planes, columns=columns)

    def propose_backward(
        self, request: Request, forced: Implementation, blueprint: Blueprint, work: Pass | None
    ) -> Iterator[Proposal]:
        for place, planes, columns in _choices(request, operands=2):
            if columns <= 32:
                stage = GradientStage(held=place, split=widest_head(request) > 64)
                yield USUAL.replace(stage=stage, planes=planes, columns=columns)
        yield from narrowest_backward(request, forced, work, USUAL.replace(stage=stage))


def _choices(request: Request, operands: int) -> Iterator[tuple[Place, int, int]]:
    """Where the held operands stay, the planes and the columns: first those that leave enough registers."""
    head = widest_head(request)
    # On RDNA3 both halves of a wave hold each operand, which then takes twice the registers.
    halves = Axis("", request.target.instructions[0].k).registers // 8
    held, output = operands * head * halves // 4, head // 2
    for columns in (64, 32, 16):
        staged = (operands + 1) * columns * head // (2 * 8 * request.target.plane_size)
        if held + output + staged + operands * columns // 2 <= _FOR_TILES:
            yield "registers", 8, columns
    for planes in (4, 2):
        yield "shared", planes, 16
    yield "registers", 4, 16


register_routine(_Rdna())

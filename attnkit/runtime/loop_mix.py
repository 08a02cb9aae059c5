"""Counts the instructions in the steady-state loop of an AMD kernel.

Attention's steady state is the cycle of basic blocks with the fewest vector instructions, among those that hold both
products and one exponential for each score. Rare branches, such as a lazy rescale, therefore do not count.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator

import attrs

from attnkit._errors import InvalidInput

_SCORES = 32 * 64
_FLOPS = 2 * _SCORES * (128 + 128)
_MAX_PATHS = 20_000
_KIND = re.compile(
    r"(?P<matrix>v_mfma|v_wmma)|(?P<exponential>v_exp)|(?P<vector>v_)|(?P<shared>ds_)|(?P<scratch>scratch_)"
    r"|(?P<global_memory>buffer_|global_|flat_)|(?P<barrier>s_barrier)"
)
_BLOCK = re.compile(r"^(?:\.L(BB\w+)|; %bb\.\d+):(.*(?:\n +;.*)*)((?:\n(?!\.LBB|; %bb\.).*)*)", re.MULTILINE)
"""A basic block's label, the comment in which clang places it in a loop, and its code."""


@attrs.frozen
class LoopMix:
    """Instructions that one wave issues: in attention, for 32 queries by 64 keys at head size 128."""

    matrix: float
    vector: float
    """Exponentials included."""
    shared: float
    scratch: float
    global_memory: float
    barrier: float


@attrs.define
class _Block:
    counts: Counter[str] = attrs.Factory(Counter)
    jump: str | None = None
    falls_through: bool = True


def loop_mix(assembly: str) -> LoopMix:
    """The steady state of clang's assembly text for one kernel."""
    lanes = 32 if "v_wmma" in assembly else 64
    scaled = (
        {kind: counts[kind] * _FLOPS / counts["flops"] for kind in _KIND.groupindex}
        for counts in _cycles(*_control_flow(assembly))
    )
    # A few exponentials beyond the scores' own go to the running state's correction.
    whole = [mix for mix in scaled if 0.95 <= mix["exponential"] * lanes / _SCORES <= 1.3]
    if not whole:
        raise InvalidInput("no loop holds both matrix products and one exponential for each score at head size 128.")
    best = min(whole, key=lambda mix: mix["vector"])
    best["vector"] += best.pop("exponential")
    return LoopMix(**best)


def innermost_mix(assembly: str) -> LoopMix:
    """Every instruction of the innermost loop that multiplies, on whichever branch it lies, for one iteration."""
    loops: dict[str, Counter[str]] = {}
    for label, comment, code in re.findall(_BLOCK, assembly):
        member = re.search(r"in Loop: Header=(\w+)", comment)
        if header := label if "Inner Loop Header" in comment else member[1] if member else None:
            loops[header] = sum(_control_flow(code)[0], loops.get(header, Counter()))
    counts = max(loops.values(), key=lambda each: each["matrix"], default=Counter())
    if not counts["matrix"]:
        raise InvalidInput("no loop holds a matrix instruction.")
    counts["vector"] += counts["exponential"]
    return LoopMix(**{name: counts[name] for name in attrs.fields_dict(LoopMix)})


def _control_flow(assembly: str) -> tuple[list[Counter[str]], list[list[int]]]:
    """Each basic block's counts, and its successors."""
    blocks, labels = [_Block()], {}
    for operation, operand in re.findall(r"^[ \t]*([^\s;]+)[ \t]*([^\s;]*)", assembly, re.MULTILINE):
        block = blocks[-1]
        if operation.endswith(":"):
            labels[operation[:-1]] = len(blocks)
            blocks.append(_Block())
        elif operation.startswith(("s_branch", "s_cbranch", "s_endpgm")):
            block.jump, block.falls_through = operand, operation.startswith("s_cbranch")
            blocks.append(_Block())
        elif kind := _KIND.match(operation):
            block.counts[str(kind.lastgroup)] += 1
            if kind["matrix"]:
                block.counts["flops"] += 2 * math.prod(map(int, re.findall(r"(\d+)x(\d+)x(\d+)", operation)[0]))
    successors: list[list[int]] = [[] for _ in blocks]
    for index, block in enumerate(blocks[:-1]):
        if block.falls_through:
            successors[index].append(index + 1)
        if block.jump in labels:
            successors[index].append(labels[block.jump])
    return [block.counts for block in blocks], successors


def _cycles(counts: list[Counter[str]], successors: list[list[int]]) -> Iterator[Counter[str]]:
    """The counts of every simple cycle with a matrix instruction, found once, from its first block that has one."""
    products = [index for index, block in enumerate(counts) if block["matrix"]]
    paths = itertools.count()
    for place, first in enumerate(products):
        # Without this pruning, every path through the epilogue's branches would be walked.
        useful = _reaching(first, successors, avoiding=set(products[:place]))
        pending: list[tuple[int, ...]] = [(first,)]
        while pending:
            if next(paths) > _MAX_PATHS:
                raise InvalidInput(f"the kernel's loops have more than {_MAX_PATHS} paths, too many to count.")
            path = pending.pop()
            for following in successors[path[-1]]:
                if following == first:
                    yield sum((counts[index] for index in path), Counter())
                elif following in useful and following not in path:
                    pending.append((*path, following))


def _reaching(goal: int, successors: list[list[int]], avoiding: set[int]) -> set[int]:
    found, frontier = {goal}, {goal}
    while frontier:
        frontier = {index for index, each in enumerate(successors) if not frontier.isdisjoint(each)} - found - avoiding
        found |= frontier
    return found

"""Writes a whole module: the function that runs one cube, and the entry point that each thread calls."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator, Sequence

from attnkit.backends.cpu import job
from attnkit.backends.cpu.backlog import COPY_CYCLES, Backlog, product_cycles
from attnkit.backends.cpu.code import Cell
from attnkit.backends.cpu.frame import CACHE_LINE, Frame
from attnkit.backends.cpu.lookahead import look_ahead
from attnkit.backends.cpu.matrices import tiles, write_matrix_product
from attnkit.backends.cpu.nests import MOST_UNROLLED, write_nest
from attnkit.backends.cpu.patterns import space
from attnkit.backends.cpu.plan import Plan
from attnkit.backends.cpu.point import Point
from attnkit.backends.cpu.products import write_product
from attnkit.backends.cpu.rewrite import rewrite
from attnkit.backends.cpu.row_tables import LONGEST_ROW
from attnkit.backends.cpu.scans import write_scan
from attnkit.backends.cpu.schedule import Step, schedule
from attnkit.backends.cpu.transposed import write_transposed
from attnkit.backends.signature import signature
from attnkit.backends.source import KernelSource
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.targets.cpu import Processor, host_processor

_MODULE = """\
target triple = "{processor.triple}"

@zeros = internal constant [{zeros} x i8] zeroinitializer, align {line}

define internal void @cube(ptr %job, ptr noalias align {line} %scratch, i32 %cube) noinline #0 {{
{body}
}}

; Any number of threads call this with one job, and each takes cubes until none is left.
define void @{name}(ptr %job) #0 {{
entry:
  %mode = alloca i32
  %next = getelementptr i8, ptr %job, i64 {job.NEXT_CUBE}
  %count = getelementptr i8, ptr %job, i64 {job.CUBES}
  %cubes = load i32, ptr %count
  %arena = call ptr @malloc(i64 {arena})
  %failed = icmp eq ptr %arena, null
  %padded = getelementptr i8, ptr %arena, i64 {line}
  %scratch = call ptr @llvm.ptrmask.p0.i64(ptr %padded, i64 -{line})
  br i1 %failed, label %fail, label %take
take:
  %cube = atomicrmw add ptr %next, i32 1 monotonic
  %more = icmp ult i32 %cube, %cubes
  br i1 %more, label %run, label %finish
run:
{run}
  br label %take
finish:
  call void @free(ptr %arena)
  ret void
fail:
  %status = getelementptr i8, ptr %job, i64 {job.STATUS}
  store atomic i32 {job.OUT_OF_MEMORY}, ptr %status monotonic, align 4
  ret void
}}

declare ptr @malloc(i64)
declare void @free(ptr)
declare ptr @llvm.ptrmask.p0.i64(ptr, i64)
{declarations}

attributes #0 = {{ nounwind "no-builtins" "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}" \
"target-cpu"="{processor.name}" "target-features"="{processor.features}" }}

{metadata}
"""
_RUN = "  call void @cube(ptr %job, ptr %scratch, i32 %cube)"
# x86 takes a hundred cycles or more over a subnormal result, unless bit 15 of the thread's MXCSR flushes it.
_RUN_FLUSHING = f"""\
  call void @llvm.x86.sse.stmxcsr(ptr %mode)
  %usual = load i32, ptr %mode
  %flushing = or i32 %usual, {1 << 15}
  store i32 %flushing, ptr %mode
  call void @llvm.x86.sse.ldmxcsr(ptr %mode)
{_RUN}
  store i32 %usual, ptr %mode
  call void @llvm.x86.sse.ldmxcsr(ptr %mode)"""
_MODE_INTRINSICS = [f"declare void @llvm.x86.sse.{name}mxcsr(ptr)" for name in ("st", "ld")]


def print_kernel(kernel: ir.Kernel, processor: Processor | None = None) -> KernelSource:
    """The LLVM IR of a kernel, for the host unless another processor is given.

    Its entry point takes a pointer to a job (see `job`). `shared_bytes` is the scratch memory of each thread.
    """
    processor = processor or host_processor()
    body, arguments = rewrite(kernel, processor), signature(kernel)
    look_ahead(body, kernel.target.plane_size)
    frame = Frame(Plan(body, kernel.target.plane_size), processor, arguments)
    used = [node.attrs["product"].instruction for node in ir.walk(body) if node.op == "product"]
    with tiles(frame.code) if any(each and each.family == "amx" for each in used) else contextlib.nullcontext():
        _Printer(frame, body).block(None)
    name = "attnkit_" + re.sub(r"\W", "_", kernel.name, flags=re.ASCII)
    flushing = kernel.flushes and processor.triple.startswith("x86_64")
    text = _MODULE.format(
        run=_RUN_FLUSHING if flushing else _RUN,
        name=name,
        processor=processor,
        job=job,
        line=CACHE_LINE,
        zeros=LONGEST_ROW,
        arena=frame.scratch_bytes + CACHE_LINE,
        bits=8 * processor.vector_bytes,
        body=frame.code.body(),
        declarations="\n".join([*frame.code.declarations, *_MODE_INTRINSICS * flushing]),
        metadata="\n".join(frame.code.metadata),
    )
    return KernelSource(name, kernel.target, text, arguments, frame.lanes, frame.scratch_bytes, tuple(frame.checks))


class _Printer:
    def __init__(self, frame: Frame, body: Sequence[Node]) -> None:
        self._frame = frame
        self._steps: dict[Node | None, list[Step]] = {None: schedule(body, frame.plan)}
        self._steps |= {node: schedule(node.body, frame.plan) for node in ir.walk(body) if node.op in ("loop", "when")}
        for steps in self._steps.values():
            for step in steps:
                used = {source for node in step.nodes for source in frame.plan.sources(node)}
                frame.stored |= used.difference(step.nodes)

    def block(self, region: Node | None) -> None:
        outer = self._frame.extents
        for step in self._steps[region]:
            last = step.nodes[-1]
            place = f"{os.path.basename(last.origin.file)}:{last.origin.line} {last.origin.function}"
            self._frame.code.line(f"; {' '.join(node.op for node in step.nodes)} at {place!a}")
            if step.space is None:
                self._alone(last)
            else:
                write_nest(self._frame, step.nodes, step.space)
        self._frame.extents = outer

    @contextlib.contextmanager
    def _prefetching(self, steps: Sequence[Step]) -> Iterator[None]:
        """Give a loop's steps a backlog, if some copy tiles and others multiply."""
        frame, outer = self._frame, self._frame.backlog
        products = [step.nodes[0] for step in steps if step.nodes[0].op == "product"]
        others = [node for step in steps for node in step.nodes if node.op != "product"]
        used = (*others, *(x for node in others for x in frame.plan.sources(node) if x in frame.plan.inlined))
        loads = {node for node in used if "ahead" in node.attrs and node not in frame.plan.transposed}
        frame.backlog = None
        if products and loads:
            vectors = {node: math.prod(axis.registers for axis in node.axes) for node in loads}
            # A turn of a nest notes at least one line, however narrow its vectors.
            lines = sum(
                n * max(frame.lanes * x.dtype.bytes / CACHE_LINE, 1 / MOST_UNROLLED) for x, n in vectors.items()
            )
            touched = {node.args[0] for node in others if node.op == "touch"}
            frame.noted |= {node: 0 if node in touched else COPY_CYCLES for node in loads}
            cycles = sum(map(product_cycles, products)) + sum(frame.noted[x] * count for x, count in vectors.items())
            frame.backlog = Backlog(frame.temporary(16 * sum(vectors.values()) + CACHE_LINE), lines, cycles)
        yield
        if frame.backlog:
            frame.backlog.finish()
        frame.backlog = outer

    def _alone(self, node: Node) -> None:
        frame, code = self._frame, self._frame.code
        match node.op:
            case "variable":
                if not space(node):
                    frame.cells[node] = Cell(code.constant(frame.type_of(node), 0))
            case "loop":
                start, stop = (Point(frame).value(limit).convert("sext", "i64") for limit in node.args)
                with code.loop(start, stop, node.attrs["step"]) as index:
                    frame.singles[node] = code.index(index).convert("trunc", "i32")
                    with self._prefetching(self._steps[node]):
                        self.block(node)
            case "when":
                with code.when(Point(frame).value(node.args[0]), rare=node.attrs["rare"]), self._prefetching([]):
                    self.block(node)
            case "product" if node.attrs["product"].instruction:
                write_matrix_product(frame, node)
            case "product":
                write_product(frame, node)
            case "padding":
                axis, grain, count = node.attrs["axis"], node.attrs["grain"], Point(frame).value(node.args[0])
                count = code.intrinsic("smin", code.intrinsic("smax", count.convert("sext", "i64"), 1), axis.size)
                frame.extents = {**frame.extents, axis.name: ((count + (grain - 1)) // grain * grain, grain)}
            case "scan":
                write_scan(frame, node)
            case _:
                write_transposed(frame, node)

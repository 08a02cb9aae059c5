"""Compiles, before the first request, every kernel that a layer can need."""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import torch
from torch import Tensor

from attnkit._errors import InvalidInput
from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import inputs_of
from attnkit.ops.attention import Attention
from attnkit.ops.call.arrangement import Arrangement, arrange
from attnkit.ops.call.call import Call, CallOptions
from attnkit.ops.call.describe import LONGEST_SEQUENCE, describe_call
from attnkit.ops.call.tensors import with_contiguous_rows
from attnkit.ops.modes import choose_executor
from attnkit.ops.plan.hook_trace import identify_in_call
from attnkit.ops.plan.specialised import specialise
from attnkit.ops.sequences import Packed, Paged, Selected
from attnkit.ops.serving.append import compile_append
from attnkit.runtime.cpu_compiler import in_child_processes
from attnkit.traits import Signature

# Sizes on both sides of every threshold by which a call chooses its kernels. A test holds them against random batches.
_SEQUENCES = (1, 2, 2048)
_QUERIES = (*range(1, 66), 256, 2048)
_KEYS = (1, 1024, 16384)


def prepare_serving(
    attend: Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    append: Mapping[str, Any] | None = None,
    progress: bool = True,
    inputs: Mapping[str, Any] | None = None,
    scale: float | None = None,
    sequences: Packed | Paged | None = None,
    selected: Selected | Tensor | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    out_scale: float | None = None,
) -> None:
    """Compile, in parallel, the kernels of every inference call that differs from this one only in its lengths.

    The arguments are those of one call of `attend`, however small. Nothing is launched, so the tensors may hold
    anything. `append` has the keywords of the layer's `append_kv`; the caches and `sequences` default to this call's.
    """
    if not isinstance(attend, Attention):
        raise InvalidInput(f"attend: expected an ak.Attention; got {type(attend).__name__}.")
    jobs: list[Callable[[], object]] = []
    if append is not None:
        shared = {"k_cache": k, "v_cache": v if append.get("v") is not None else None, "sequences": sequences}
        jobs.append(functools.partial(compile_append, **{"v": None, **shared, **append}))
    q, k, v, arrangement = arrange((q, k, v), sequences, selected, num_splits, batch_invariant, out, out_scale, None)
    q, k, v = with_contiguous_rows(q, k, v, arrangement)
    hooks, executor, inputs = attend._current_hooks(), choose_executor(q.device), inputs or {}
    blueprint, options = hooks.blueprint, CallOptions(dropout=attend._drops())
    fit = executor.target, executor.processors()
    given = describe_call(blueprint, q, k, v, inputs, scale, options, arrangement, *fit)
    calls: dict[Signature, Call] = {given.signature: given}
    inputs_for_any = _for_any_batch(blueprint, inputs)
    for tensors, other in _other_batches(q, k, v, arrangement):
        call = describe_call(
            blueprint, *tensors, inputs_for_any, scale, options, other, *fit, unknown=("batch", "q_len", "kv_len")
        )
        calls.setdefault(call.signature, call)
    with torch.no_grad():
        seen = identify_in_call(blueprint, hooks.snapshot(), q, k, v, inputs, arrangement)

    def load(call: Call) -> object:
        return specialise(blueprint, seen, call, q.device).forward.load()

    jobs += [functools.partial(load, call) for call in calls.values()]
    _run_together(jobs, torch.get_num_threads() if q.is_cpu else None, progress)


def _for_any_batch(blueprint: Blueprint, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Meta inputs, of which those that broadcast fit any call."""
    wanted = inputs_of(blueprint)
    return {
        name: x.new_empty(() if wanted[name].dims else x.shape, device="meta") if isinstance(x, Tensor) else x
        for name, x in inputs.items()
    }


def _resized(tensor: Tensor, *sizes: int, start: int = 16) -> Tensor:
    """A meta tensor with these first sizes, near the address `start`, and aligned just where this one is."""
    shape, offset = (*sizes, *tensor.shape[len(sizes) :]), (start + tensor.data_ptr() % 16) // tensor.itemsize
    strides = [step + room for step, room in zip(tensor.stride(), (2**44, 2**34, 0, 0), strict=True)]  # so none meet
    return tensor.new_empty(2**59, device="meta").as_strided(shape, strides, offset)


def _other_batches(
    q: Tensor, k: Tensor, v: Tensor, arrangement: Arrangement
) -> Iterator[tuple[tuple[Tensor, Tensor, Tensor], Arrangement]]:
    """Calls on meta tensors that are laid out as these are, the smallest first."""
    packed, heads, (_, kv_heads, page_size, _) = arrangement.queries == "packed", q.shape[1], k.shape
    for batch, keys, queries, uneven in itertools.product(_SEQUENCES, _KEYS, _QUERIES, range(1 + packed)):
        outer, tokens = (1, batch * queries - uneven) if packed else (batch, queries)
        if outer * heads * tokens > LONGEST_SEQUENCE:
            continue
        key_rows = {
            "dense": (batch, kv_heads, keys),
            "packed": (1, kv_heads, tokens if keys == 1 else batch * keys),
            "cached": (batch, kv_heads, keys),
            "paged": (1,),
        }[arrangement.keys]
        sizes: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), (batch + 1,)),
            "block_table": (batch, -(-keys // max(page_size, 1))),
            "selected": (outer, arrangement.indices.get("selected", q).shape[1], tokens),
        }
        indices = {
            name: x.new_empty((*(first := sizes.get(name, (batch,))), *x.shape[len(first) :]), device="meta")
            for name, x in arrangement.indices.items()
        }
        out = None if arrangement.out is None else _resized(arrangement.out, outer, heads, tokens)
        values = _resized(v, *key_rows, start=16 if v.data_ptr() == k.data_ptr() else 32)
        tensors = _resized(q, outer, heads, tokens), _resized(k, *key_rows), values
        yield tensors, arrangement._replace(indices=indices, out=out)


def _run_together(jobs: Sequence[Callable[[], object]], threads: int | None, progress: bool) -> None:
    """Tracing holds the GIL, but compilers do not."""
    from rich.console import Console
    from rich.progress import track

    def run(job: Callable[[], object]) -> None:
        in_child_processes.set(threads != 1)
        with torch.no_grad():
            job()

    pool = ThreadPoolExecutor(threads, "attnkit")
    try:
        done = as_completed([pool.submit(contextvars.copy_context().run, run, job) for job in jobs])
        for each in track(done, "Compiling attention", len(jobs), console=Console(stderr=True), disable=not progress):
            each.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)

"""Sage attention: softmax attention over quantised tensors. It is an `Attention` with readers, and has no kernel."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attnkit._errors import InvalidInput
from attnkit.components import Causal, Codebook, Dequantise, Quantise
from attnkit.ops.attention import Attention
from attnkit.ops.call.tensors import FLOATS, autocast
from attnkit.ops.call.views import View, like_queries
from attnkit.ops.modes import choose_executor
from attnkit.ops.plan import small_kernels
from attnkit.ops.quantisation.quantiser import Per, Quantised, quantise
from attnkit.targets import DType
from attnkit.traits import Mask, MaskFunction, Reader

_INT8: Mapping[str, tuple[Any, Any]] = {"q": (torch.int8, "token"), "k": (torch.int8, "block")}
MODES: Mapping[str, Mapping[str, tuple[Any, Any]]] = {
    "qk_int8": _INT8,
    "qk_int8_pv_fp8": {**_INT8, "v": ("fp8", "channel")},
    "all_fp8": {"q": ("fp8", "head"), "k": ("fp8", "head"), "v": ("fp8", "head")},
    "kv_16bit": {},
    "kv_fp8": {"k": ("fp8", "head"), "v": ("fp8", "head")},
    "kv_int8": {"k": ("codebook8", "channel"), "v": ("codebook8", "block")},
    "kv_int4": {"k": ("codebook4", "channel"), "v": ("codebook4", "block")},
}
"""The format of each tensor that a mode quantises, and what shares a scale. The kernel itself rounds by "token"."""


def sage_attention(
    q: Tensor | Quantised,
    k: Tensor | Quantised,
    v: Tensor | Quantised,
    *,
    mode: str = "qk_int8",
    block: int = 128,
    causal: bool = False,
    mask: MaskFunction | Mask | None = None,
    inputs: Mapping[str, Any] | None = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attend over [batch, heads, seq, dim] tensors in reduced precision, for inference.

    A `Quantised` argument is used as it is. A plain tensor is quantised as `mode` says, in blocks of `block` tokens,
    and K's mean is subtracted first, which softmax does not notice. `inputs` are the mask's.
    """
    if torch.compiler.is_dynamo_compiling():
        options = {"causal": causal, "mask": mask, "inputs": inputs, "scale": scale, "return_lse": return_lse}
        return torch.compiler.disable(sage_attention)(q, k, v, mode=mode, block=block, **options)
    q, k, v = prepare(q, k, v, mode, block, by_token=False)
    named = {"q": q, "k": k, "v": v}
    given = {name: x for name, x in named.items() if isinstance(x, Quantised)}
    for name, x in given.items():
        if x.mean is not None and name != "k":
            raise InvalidInput(f"{name}: only the keys' mean drops out of softmax. Quantise {name} with smooth=False.")
    if inputs is not None and not isinstance(inputs, Mapping):
        raise InvalidInput(f"inputs: expected a mapping from names to tensors or numbers; got {type(inputs).__name__}.")
    extra = {f"sage_{name}_scales": x.scales for name, x in given.items()}
    extra |= {f"sage_{name}_codebook": x.codebook for name, x in given.items() if x.codebook is not None}
    tensors = [x.codes if isinstance(x, Quantised) else x for x in named.values()]
    forms = tuple(_form(x) if isinstance(x, Quantised) else name in MODES[mode] for name, x in named.items())
    attend = _plain(forms, bool(causal)) if mask is None else _attention(forms, bool(causal), mask)
    out = None
    if all(x.itemsize == 1 for x in tensors) and q.dtype is not torch.bfloat16:
        out = torch.empty_strided(
            *like_queries(View.of(tensors[0]), v.shape[3]), dtype=q.dtype, device=tensors[0].device
        )
    result = attend(*tensors, inputs={**(inputs or {}), **extra}, scale=scale, return_lse=return_lse, out=out)
    if not return_lse or not isinstance(k, Quantised) or k.mean is None:
        return result
    output, lse = result
    queries = q.dequantise() if isinstance(q, Quantised) else q
    means = k.mean.to(lse.dtype).repeat_interleave(q.shape[1] // max(k.shape[1], 1), 1)
    return output, lse + (queries * means[:, :, None]).sum(3) * (q.shape[3] ** -0.5 if scale is None else scale)


def prepare(q: Any, k: Any, v: Any, mode: str, block: int, by_token: bool = True) -> list[Any]:
    """The tensors, with the plain ones quantised as the mode says. `by_token` does the kernel's own rounding too."""
    if not isinstance(mode, str) or mode not in MODES:
        raise InvalidInput(f"mode: expected one of {', '.join(MODES)}; got {mode!r}.")
    named = {"q": q, "k": k, "v": v}
    tensors = {name: x.codes if isinstance(x, Quantised) else x for name, x in named.items()}
    small_kernels.check_dense(tensors)
    small_kernels.refuse_gradients("sage_attention", tensors.values())
    for name, x in named.items():
        if isinstance(x, Tensor) and (x.ndim != 4 or x.dtype not in FLOATS):
            raise InvalidInput(
                f"{name}: expected floats of [batch, heads, seq, dim], or a Quantised; "
                f"got {x.dtype} of shape {list(x.shape)}."
            )
        named[name] = x = autocast(x) if isinstance(x, Tensor) else x
        if isinstance(x, Tensor) and isinstance(named["q"], Tensor) and x.dtype is not named["q"].dtype:
            raise InvalidInput(
                f"{name}: its dtype is {x.dtype}, but q's is {named['q'].dtype}. Convert one with .to()."
            )
    target = choose_executor(tensors["q"].device).target
    fp8 = torch.float8_e4m3fnuz if target.multiplies(DType.float8_e4m3fnuz) else torch.float8_e4m3fn
    # A call has one dtype, so beside codes of another, the queries cannot stay as they are.
    floats = {x.codes.dtype for x in named.values() if isinstance(x, Quantised) and x.codes.itemsize > 1}
    for name, (format, per) in MODES[mode].items():
        if isinstance(x := named[name], Quantised):
            continue
        if per != "token":
            named[name] = quantise(x, fp8 if format == "fp8" else format, per=per, block=block, smooth=name == "k")
        elif floats - {x.dtype} or (by_token and target.multiplies(DType.of(format))):
            named[name] = quantise(x, format, block=1)
    return list(named.values())


_Form = tuple[Per, int, int] | bool
"""Of a plain tensor, whether the kernel rounds it."""


def _form(x: Quantised) -> _Form:
    """What shares a scale, the tokens of a block, and the entries of a codebook."""
    return x.per, x.block if x.per == "block" else 1, 0 if x.codebook is None else len(x.codebook)


def _reader(name: str, form: _Form) -> list[Reader] | Reader | None:
    if isinstance(form, bool):
        return Quantise() if form else None
    per, block, entries = form
    scaled = Dequantise(
        f"sage_{name}_scales",
        per="token" if per == "block" else "sequence",
        token_group=block,
        column_group=1 if per == "channel" else None,
    )
    return [Codebook(f"sage_{name}_codebook", bits=4 if entries == 16 else 8), scaled] if entries else scaled


def _attention(forms: tuple[_Form, ...], causal: bool, mask: MaskFunction | Mask | None = None) -> Attention:
    query, key, value = map(_reader, "qkv", forms)
    if causal:
        mask = Causal() if mask is None else Causal() & mask
    return Attention(mask=mask, query_reader=query, key_reader=key, value_reader=value)


_plain = functools.lru_cache(64)(_attention)

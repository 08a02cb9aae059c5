"""The suites on caches and packed tokens: decode and prefill."""

import functools
from collections.abc import Callable, Iterator, Sequence

import attrs
import torch
from torch import Tensor

import attnkit as ak
from attnkit.cli.bench import libraries, reference
from attnkit.cli.bench.contest import Contender, contest, warm_calls
from attnkit.cli.bench.peers import FLASH_ATTENTION_2, sdpa_peers
from attnkit.cli.bench.reference import Formula
from attnkit.cli.bench.report import OURS, Row
from attnkit.cli.bench.settings import Settings, Shape, Tensors, float8_of
from attnkit.cli.bench.throughput import ours
from attnkit.cli.bench.timing import median_seconds
from attnkit.cli.bench.workloads import Instance, Workload
from attnkit.components import Causal, Dequantise
from attnkit.runtime.torch_private import flash_attention

_GPU_DECODE = (Shape(64, 32, 8, 4096, 128), Shape(1, 32, 8, 131072, 128), Shape(8, 32, 8, 1024, 128))
_CPU_DECODE = (Shape(8, 32, 8, 1024, 128), Shape(1, 32, 8, 16384, 128))
_GPU_LENGTHS = (1500, 128, 8192, 700, 3000, 256, 5000, 333, 2048, 1024, 6500, 190, 4096, 512, 900, 2600)
_PAGE_SIZE = 16
_FP8_SCALE = 2.0**-4
_CAUSAL = Formula(mask=reference.causal)


def decode(settings: Settings) -> Iterator[Row]:
    """One query for each sequence. In every row, aiter reads pages and the other peers contiguous tensors."""
    for shape in settings.shapes.dense if settings.tiny else _GPU_DECODE if settings.gpu else _CPU_DECODE:
        yield from _decode_rows(shape, settings)


def _decode_rows(shape: Shape, settings: Settings) -> Iterator[Row]:
    tensors = settings.tensors(shape, f"decode {shape}", training=False, queries=1)
    (q, k, v, upstream), attend = tensors, ak.Attention(mask=Causal())
    scaled = ak.Attention(mask=Causal(), key_reader=Dequantise("k_scale"), value_reader=Dequantise("v_scale"))
    whole = ak.Paged(None, _indices([shape.length] * shape.batch, settings))
    k_pages, v_pages, paged = _shuffled_pages(k, v, settings)
    float8 = float8_of(settings.hip.target) if settings.hip else torch.float8_e4m3fn
    k8, v8 = ((x.transpose(1, 2) / _FP8_SCALE).to(float8) for x in (k, v))
    k_rounded, v_rounded = (x[-1:].transpose(1, 2).to(q.dtype) * _FP8_SCALE for x in (k8, v8))
    scales = {"k_scale": _FP8_SCALE, "v_scale": _FP8_SCALE}
    cases: dict[str, Callable[[], Tensor]] = {
        "dense": functools.partial(attend, q, k, v),
        "contiguous": functools.partial(attend, q, k.transpose(1, 2), v.transpose(1, 2), sequences=whole),
        f"pages of {_PAGE_SIZE}": functools.partial(attend, q, k_pages, v_pages, sequences=paged),
        "fp8": functools.partial(scaled, q, k8, v8, sequences=whole, inputs=scales),
    }
    rows = {name: Row(f"{shape} {name}", name) for name in cases}
    contenders = [*libraries.decoding_peers(settings, k_pages, v_pages, paged), *sdpa_peers(settings, causal=False)]
    peers = warm_calls(rows["dense"], contenders, tensors, backward=False)
    calls = dict(peers)
    for name, call in cases.items():
        with rows[name].attempt(OURS):
            given = Tensors(q[-1:], k_rounded, v_rounded, upstream[-1:]) if name == "fp8" else tensors
            reference.check(Formula(), given, [call()])
            calls[name] = call
    rates = {name: (k.nbytes + v.nbytes) / each / 1e9 for name, each in median_seconds(calls, settings).items()}
    for name, row in rows.items():
        others = {"unquantised": "contiguous"} if name == "fp8" else {peer: peer for peer in peers}
        row.figures = {column: rates[source] for column, source in {OURS: name, **others}.items() if source in rates}
        yield row.compared()


def prefill(settings: Settings) -> Iterator[Row]:
    """Causal attention over packed sequences of different lengths, and over pages beside our dense tensors."""
    lengths = (70, 16, 128) if settings.tiny else _GPU_LENGTHS if settings.gpu else (700, 128, 2048, 333)
    for shape in settings.shapes.dense[:2]:
        yield _packed_row(shape, lengths, settings)
    for shape in settings.shapes.dense[:2]:
        tensors = settings.tensors(shape, f"paged prefill {shape}", training=False)
        k, v, paged = _shuffled_pages(tensors.k, tensors.v, settings)
        attend = functools.partial(ak.Attention(mask=Causal()), k=k, v=v, sequences=paged)
        contenders = [Contender(OURS, lambda q, *_, call=attend: call(q), _CAUSAL), ours(True, name="dense")]
        row = Row(f"{shape} pages of {_PAGE_SIZE}", "paged")
        yield contest(row, contenders, tensors, _CAUSAL.flops(shape, settings.device), False, settings)


def _packed_row(shape: Shape, lengths: Sequence[int], settings: Settings) -> Row:
    heads = str(shape).split()[1]
    row = Row(f"b{len(lengths)} {heads} s{min(lengths)} to {max(lengths)} d{shape.head_dim} packed", "packed")
    sizes = lengths, lengths, shape.heads, shape.kv_heads, shape.head_dim
    instance = Instance.of(Workload(*sizes, variant="causal", addressing="packed"), settings)
    offsets, check = instance.sequences.cu_seqlens_q, functools.partial(instance.check, whole=True)
    attend = functools.partial(ak.Attention(mask=Causal()), sequences=ak.Packed(offsets, offsets))
    checked = Contender(OURS, attend, ours=True), *libraries.packed_peers(settings, offsets, max(lengths))
    contenders = [*(attrs.evolve(each, check=check) for each in checked), _packed_peer(instance, offsets)]
    return contest(row, contenders, instance.tensors, instance.work()[0], False, settings)


def _packed_peer(instance: Instance, offsets: Tensor) -> Contender:
    """PyTorch's own, which is timed and not checked."""
    settings, lengths = instance.settings, instance.workload.keys
    if settings.gpu:
        rest = offsets, offsets, max(lengths), max(lengths), 0.0, True, False
        return Contender(FLASH_ATTENTION_2 if settings.nvidia else "SDPA flash", lambda *x: flash_attention(*x, *rest))
    peer, sequences = sdpa_peers(settings, causal=True)[0], [instance.gathered(b)[:3] for b in range(len(lengths))]
    return Contender("SDPA, one by one", lambda *_: [peer.attend(*each) for each in sequences][-1])


def _shuffled_pages(k: Tensor, v: Tensor, settings: Settings) -> tuple[Tensor, Tensor, ak.Paged]:
    batch, _, length, _ = k.shape
    order = torch.randperm(batch * length // _PAGE_SIZE, generator=torch.Generator().manual_seed(0)).to(k.device)
    k, v = (x.transpose(1, 2).flatten(0, 1).unflatten(0, (-1, _PAGE_SIZE))[order] for x in (k, v))
    return k, v, ak.Paged(order.argsort().int().view(batch, -1), _indices([length] * batch, settings))


def _indices(values: Sequence[int], settings: Settings) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=settings.device)

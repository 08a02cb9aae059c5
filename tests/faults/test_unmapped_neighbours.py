"""Tensors with nothing mapped on either side, so that any access outside them faults."""

import contextlib
import types

import pytest
import torch

import attnkit as ak
from attnkit.components import SlidingWindow
from tests.serving.batches import Batch, on

_PAGE = 2 << 20


@contextlib.contextmanager
def alone(tensor, at_end):
    """A copy at one end of a mapping, in the middle of addresses that are only reserved."""
    cuda = pytest.importorskip("cuda.bindings.driver")
    size, kind, access = -(-tensor.nbytes // _PAGE) * _PAGE, cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
    kind.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location.type = access.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    (_, reserved), (_, memory) = cuda.cuMemAddressReserve(3 * size, 0, 0, 0), cuda.cuMemCreate(size, kind, 0)
    start = int(reserved) + size
    assert not any([*cuda.cuMemMap(start, size, 0, memory, 0), *cuda.cuMemSetAccess(start, size, [access], 1)])
    array = {"shape": (tensor.nbytes,), "typestr": "|u1", "data": (start + at_end * (size - tensor.nbytes), False)}
    place = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=array | {"version": 2}), device="cuda")
    yield place.view(tensor.dtype).view(tensor.shape).copy_(tensor)
    torch.cuda.synchronize()
    cuda.cuMemUnmap(start, size), cuda.cuMemRelease(memory), cuda.cuMemAddressFree(reserved, 3 * size)


@on("gpu")
@pytest.mark.skipif(torch.version.hip is not None, reason="maps memory through NVIDIA's driver")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("page_size", [None, 1, 16, 64])
def test_a_window_touches_nothing_outside_its_tensors(family, page_size, at_end):
    batch = Batch(family, [1, 300, 7, 40], [500, 1211, 7, 333], heads=7, kv_heads=1, head=128)
    call = batch.paged(batch.pages(page_size)) if page_size else batch.packed()
    with contextlib.ExitStack() as stack:
        call |= {name: stack.enter_context(alone(call[name], at_end)) for name in "qkv"}
        batch.check(ak.Attention(mask=SlidingWindow(100)), call)

"""Takes a call's DTensors apart, and puts its results together. Each rank attends over its own sequences and heads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.distributed import tensor as distributed
from torch.distributed.tensor import DTensor, Partial, Replicate

from attnkit._errors import InvalidInput
from attnkit.ops.call.arrangement import Arrangement
from attnkit.ops.compiled.shards import Shard, Share
from attnkit.traits import Input

_SEED_STEP = 0x1E3779B97F4A7C15


class Sharding:
    """It follows q. Where q is not evenly sharded by batch or heads, every rank gathers it and computes the same."""

    def __init__(self, tensors: Sequence[Tensor], arrangement: Arrangement) -> None:
        q, k, _ = tensors
        if not isinstance(q, DTensor) or not all(isinstance(each, DTensor) for each in tensors):
            kinds = ", ".join(type(each).__name__ for each in tensors)
            raise InvalidInput(f"q, k, v: if one is a DTensor, all must be; got {kinds}. Use DTensor.from_local.")
        self._mesh = q.device_mesh
        self._sizes = {"batch": q.shape[0], "heads": q.shape[1]}
        dense, lists = not arrangement.indices, arrangement.indices.get("selected")
        groups = [lists.shape[1]] if lists is not None and lists.shape[1] != 1 else []
        groups += [arrangement.ranking[1] or k.shape[1]] if arrangement.ranking else []
        self._split: list[str | None] = []
        """What each dimension of the mesh divides."""
        shares = {"batch": Share(), "heads": Share()}
        for mesh_dim, placement in enumerate(q.placements):
            dim = placement.dim if type(placement) is distributed.Shard else None
            name = "heads" if dim == 1 else "batch" if dim == 0 and dense else None
            if name is not None:
                ranks, (place, parts) = self._mesh.size(mesh_dim), shares[name]
                sizes = [self._sizes[name], *[k.shape[1]] * (name == "heads" and bool(k.shape[1] != 1))]
                if any(size % (parts * ranks) for size in sizes + groups * (name == "heads")):
                    name = None
                else:
                    shares[name] = Share(place * ranks + self._mesh.get_local_rank(mesh_dim), parts * ranks)
            self._split.append(name)
        self.shard = Shard(shares["batch"], shares["heads"], Share() if k.shape[1] == 1 else shares["heads"])

    def tensors(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """This rank's q, k and v."""
        dims = {"batch": 0, "heads": 1}
        of_keys = dims if self.shard.kv_heads == self.shard.heads else {"batch": 0}
        return [self.local(each, of_keys if place else dims) for place, each in enumerate(tensors)]

    def arranged(self, arrangement: Arrangement) -> Arrangement:
        """The same, with this rank's groups of a selection or of a ranking."""
        indices, ranking = dict(arrangement.indices), arrangement.ranking
        if "selected" in indices and indices["selected"].shape[1] != 1:
            indices["selected"] = self.local(indices["selected"], {"heads": 1})
        ranking = ranking and (ranking[0], ranking[1] // self.shard.heads.parts)
        return arrangement._replace(indices=indices, ranking=ranking)

    def input(self, value: Any, declared: Input | None) -> Any:
        """This rank's part of an input that declares its dimensions, and the whole of any other."""
        if not isinstance(value, Tensor):
            return value
        dims = {}
        for back, name in zip(range(1, value.ndim + 1), reversed((declared and declared.dims) or ()), strict=False):
            if name in self._sizes and (size := value.shape[-back]) != 1:
                if size != self._sizes[name]:
                    raise InvalidInput(
                        f"inputs[{declared and declared.name!r}]: the shape {list(value.shape)} does not broadcast to "
                        f"{self._sizes[name]} {name}. Give the whole tensor, or a DTensor."
                    )
                dims[str(name)] = value.ndim - back
        return self.local(value, dims)

    def local(self, tensor: Tensor, dims: Mapping[str, int] = {}) -> Tensor:
        """This rank's part along these dimensions. Where ranks read the same, their gradients are summed."""
        if not isinstance(tensor, DTensor):
            if not dims and not tensor.requires_grad:
                return tensor
            tensor = DTensor.from_local(tensor, self._mesh, [Replicate()] * self._mesh.ndim)
        if tensor.device_mesh != self._mesh:
            raise InvalidInput(f"a DTensor is on {tensor.device_mesh}, but q is on {self._mesh}. Use one mesh.")
        placements = self._placements(dims)
        gradients = [
            Partial() if name and name not in dims else placement
            for name, placement in zip(self._split, placements, strict=True)
        ]
        # Kernels read by address, so a collective that is under way has to end first.
        return tensor.redistribute(placements=placements, async_op=False).to_local(grad_placements=gradients)

    def whole(self, result: Tensor) -> Tensor:
        """The DTensor of which this output or LSE is a part."""
        return DTensor.from_local(result, self._mesh, self._placements({"batch": 0, "heads": 1}))

    def seed(self, drawn: Tensor) -> Tensor:
        """A dropout seed that differs between shards and agrees between replicas, however ranks are seeded."""
        if None in self._split:
            drawn = DTensor.from_local(drawn, self._mesh, [Partial("max")] * self._mesh.ndim).full_tensor()
        shard = self.shard
        return drawn ^ (shard.batch.place * shard.heads.parts + shard.heads.place) * _SEED_STEP % 2**63

    def _placements(self, dims: Mapping[str, int]) -> list[distributed.Placement]:
        return [distributed.Shard(dims[name]) if name and name in dims else Replicate() for name in self._split]

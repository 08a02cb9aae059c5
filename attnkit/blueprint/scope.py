"""What a routine declares that it serves."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import attrs

from attnkit._errors import InvalidConfig
from attnkit.targets import DType, Feature
from attnkit.traits import GemmSignature, Precision, Request, Signature

_VENDORS = ("amd", "nvidia", "cpu")


def _vendors(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _features(features: Iterable[Feature | str]) -> tuple[Feature, ...]:
    return tuple(map(Feature, features))


def _dtypes(roles: Mapping[str, Iterable[object]]) -> Mapping[str, tuple[DType, ...]]:
    return {role: tuple(map(DType.of, dtypes)) for role, dtypes in roles.items()}


def _generation(name: str) -> tuple[str, int] | None:
    """A chip's line and its place in it. AMD's last digits are hexadecimal: gfx90a comes before gfx942."""
    found = re.fullmatch(r"(gfx|sm_)([0-9a-f]+)", name)
    return (found[1], int(found[2], 16)) if found else None


def _listed(values: Collection[Any]) -> str:
    return f"{values[0]} to {values[-1]}" if isinstance(values, range) and values else " or ".join(map(str, values))


@attrs.frozen(kw_only=True, eq=False)
class Scope:
    """The requests that a routine is offered. What is left out admits everything."""

    operator: str = "attention"
    vendors: tuple[str, ...] = attrs.field(default=(), converter=_vendors)
    oldest: str | None = None
    """The first architecture, by its target's name."""
    newest: str | None = None
    features: tuple[Feature, ...] = attrs.field(default=(), converter=_features)
    """The target must have them all."""
    dtypes: Mapping[str, tuple[DType, ...]] = attrs.field(factory=dict, converter=_dtypes)
    """The allowed dtypes of each role of `Precision`."""
    traits: Mapping[str, Collection[Any]] = attrs.field(factory=dict)
    """The allowed values of each field of `Signature`, such as `{"head_dim": range(1, 129)}`."""
    deterministic: bool = True
    """Whether its kernels can give the same bits in every run."""

    def __attrs_post_init__(self) -> None:
        for field, given, known in (
            ("vendors", self.vendors, _VENDORS),
            ("dtypes", self.dtypes, attrs.fields_dict(Precision)),
            ("traits", self.traits, attrs.fields_dict(GemmSignature if self.operator == "gemm" else Signature)),
        ):
            for name in given:
                if name not in known:
                    raise InvalidConfig(f"Scope: {field} takes {', '.join(known)}; got {name!r}.")
        for bound in (self.oldest, self.newest):
            if bound is not None and _generation(bound) is None:
                raise InvalidConfig(f"Scope: an architecture is named like gfx942 or sm_90; got {bound!r}.")

    def objections(self, request: Request, operator: str, deterministic: bool) -> Iterator[str]:
        """Each way in which a request lies outside it."""
        target = request.target
        if operator != self.operator:
            yield f"it serves {self.operator}, not {operator}"
            return
        if self.vendors and target.vendor not in self.vendors:
            yield f"it serves {_listed(self.vendors)} targets, not {target.vendor}"
        own = _generation(target.name)
        for bound, direction, word in ((self.oldest, 1, "newer"), (self.newest, -1, "older")):
            limit = _generation(bound or "")
            if limit and (own is None or own[0] != limit[0] or (own[1] - limit[1]) * direction < 0):
                yield f"it needs {bound} or {word}, not {target}"
        for feature in self.features:
            if feature not in target.features:
                yield f"{target} lacks the feature {feature.value}"
        for role, dtypes in self.dtypes.items():
            if request.dtype(role) not in dtypes:
                yield f"it needs the {role} in {_listed(dtypes)}, not {request.dtype(role)}"
        for name, values in self.traits.items():
            if getattr(request.signature, name) not in values:
                yield f"it needs {name} to be {_listed(values)}, not {getattr(request.signature, name)}"
        if deterministic and not self.deterministic:
            yield "it is not deterministic"

"""attnkit as an attention implementation of Hugging Face Transformers."""

from __future__ import annotations

import functools
import types
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers import AttentionInterface, masking_utils
from transformers.utils import output_capturing

from attnkit._errors import InvalidConfig, InvalidInput, Unavailable
from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import hooks_of, inputs_of
from attnkit.compat._model_calls import attend_packed, attend_under
from attnkit.compat._model_checks import guard
from attnkit.compat._model_documents import documents_of, watch_positions
from attnkit.compat._model_layers import is_for_attention, is_model_layer, knows_its_causality, weighs_before_sinks
from attnkit.compat._model_masks import ModelMask, at_offsets, same_document, unpadded
from attnkit.compat._model_positions import DROPPED, after_dropped_keys, dropped_by_pages
from attnkit.components import Bias, Causal, SlidingWindow, Softcap, Softmax, TensorMask, Window
from attnkit.ops.attention import Attention, repeater_of
from attnkit.ops.recent import Recent
from attnkit.ops.sequences import Packed, Selected
from attnkit.ops.warm import Repeater
from attnkit.traits import StateMembers
from attnkit.traits.hooks import keywords

__all__ = ["register"]

_RESERVED = ("flash", "sdpa", "flex_attention", "paged", "/", "|")
# Models hand every keyword down to every layer. These are meant for other parts, or are only bounds on a size.
_NOT_FOR_ATTENTION = frozenset(
    {
        *("cache_position", "encoder_attention_mask", "encoder_hidden_states", "labels", "logits_to_keep"),
        *("max_length_k", "max_length_q", "mm_token_type_ids", "num_items_in_batch", "output_hidden_states"),
        *("output_attentions", "output_router_logits", "return_dict", "shift_labels", "token_type_ids", "use_cache"),
    }
)
_HONOURED = ("block_indices", "deterministic", "indices", "sinks")
_TILE = 64
"""The queries that share a read of the keys, at the least, unless each gathers its own."""
_MODEL_INPUTS = ("model_padding", "model_documents", "model_position_bias", "model_sinks")
_SCORES = {"model_position_bias": Bias("model_position_bias"), "model_additive_mask": Bias("model_additive_mask")}
_MASKS = {"model_padding": unpadded, "model_documents": same_document, "model_mask": TensorMask("model_mask")}

_built = types.SimpleNamespace()
"""Every `Attention` so far. They are attributes because Dynamo can read one that appears while it traces."""
_collector = output_capturing._active_collector
_blueprints: list[Blueprint] = []
_names: dict[tuple[Any, ...], str] = {}
_repeaters: Recent[Repeater] = Recent(64)
_Layer = tuple[Any, Any]
"""A layer's settings; and its keywords, which are kept because the settings have the ids of their values."""


def register(name: str = "attnkit", blueprint: Blueprint | None = None) -> None:
    """Let models load with `attn_implementation=name`.

    A blueprint adds to what a model asks for: its scores follow the model's, and a key must pass both masks. Each of
    its run-time inputs is a keyword of the model's call, or else an attribute of the layer's attention module.
    """
    if not isinstance(name, str) or name in ("", "eager") or any(part in name for part in _RESERVED):
        raise InvalidConfig(
            f"name: Transformers has its own meaning for 'eager', and for names with {', '.join(_RESERVED)}; "
            f"got {name!r}. Choose another string."
        )
    if blueprint is not None and not isinstance(blueprint, Blueprint):
        raise InvalidConfig(f"blueprint: expected a Blueprint; got {blueprint!r}. For a file, use Blueprint.load.")
    blueprint = blueprint or Blueprint()
    AttentionInterface.register(name, _Implementation(blueprint))
    watch_positions(name)
    guard(name, blueprint)


class _Implementation:
    """Transformers' attention interface, for one blueprint."""

    def __init__(self, blueprint: Blueprint) -> None:
        _blueprints.append(blueprint)
        self._number, self._scale, self._dropout = len(_blueprints) - 1, blueprint.scale, blueprint.dropout
        self._inputs = {name: each.required for name, each in inputs_of(blueprint).items()}
        self._counts_keys = DROPPED in inputs_of(after_dropped_keys(blueprint))
        self._needs_end = any(keywords(hook).keys() & {"q_pos", "kv_len"} for hook in hooks_of(blueprint))

    def __call__(
        self,
        module: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: ModelMask | Tensor | None = None,
        dropout: float = 0.0,
        scaling: float | None = None,
        **keywords: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Most layers repeat the call of the one before, with the same mask, and go straight to its kernels."""
        mask, layer = attention_mask, None
        if not is_dynamo_compiling() and type(mask) is ModelMask and mask.tensor is None and not _collector.get():
            settings = self, type(module), dropout, scaling, *keywords, *map(id, keywords.values())
            earlier, again, _ = mask.latest
            if earlier == settings and (output := again(query, key, value)) is not None:
                return output, None
            layer, mask.latest = (settings, keywords), (None, None, None)
        return self._attend(module, query, key, value, mask, dropout, scaling, layer, **keywords)

    def _attend(
        self,
        module: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: ModelMask | Tensor | None,
        dropout: float,
        scaling: float | None,
        layer: _Layer | None,
        /,
        *,
        is_causal: bool | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        position_bias: Tensor | None = None,
        position_ids: Tensor | None = None,
        seq_idx: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        cu_seq_lens_k: Tensor | None = None,
        attnkit_weights: bool = False,
        **others: Any,
    ) -> tuple[Tensor, Tensor | None]:
        asked = {} if _NOT_FOR_ATTENTION.issuperset(others) else self._asked(module, others, attention_mask)
        inputs = self._own_inputs(module, others) if self._inputs else {}
        (batch, _, queries, _), (key_batch, _, keys, _) = query.shape, key.shape
        if batch != key_batch:  # as with learned queries
            layer = None
            batch = key_batch if batch == 1 else batch
            query, key, value = (each.expand(batch, -1, -1, -1) for each in (query, key, value))
        mask, shape, indices = attention_mask, (batch, 1, queries, keys), asked.get("indices")
        if not isinstance(mask, ModelMask) or mask.tensor is not None or mask.shape != shape:
            mask = ModelMask(shape, query.dtype, query.device)
            if attention_mask is not None:
                inputs.update(_dense(attention_mask, keys))
            elif indices is None:
                _assume(mask, module, is_causal, sliding_window, cu_seq_lens_q is not None)
        weighs = attnkit_weights or bool(others.get("output_attentions")) or _collects_attentions()
        call: dict[str, Any] = {"inputs": inputs, "scale": scaling if self._scale is None else self._scale}
        if indices is not None:
            _select(call, indices, query, key, masked=attention_mask is not None, dense=weighs)
        packed = (cu_seq_lens_q is not None or cu_seq_lens_k is not None) and indices is None
        documents = None if packed else documents_of(mask, position_ids) if seq_idx is None else seq_idx
        if seq_idx is not None and not packed and not queries == keys == seq_idx.shape[-1]:
            raise InvalidInput(f"seq_idx: it has {seq_idx.shape[-1]} tokens, but the layer has {keys} keys.")
        if not mask.padding is documents is position_bias is s_aux is None:
            given = zip(_MODEL_INPUTS, (mask.padding, documents, position_bias, s_aux), strict=True)
            inputs.update({name: tensor for name, tensor in given if tensor is not None})
        if packed:
            call["sequences"] = _sequences(mask, inputs, cu_seq_lens_q, cu_seq_lens_k, query.device)
        if self._counts_keys and mask.dropped > 0:
            dropped = torch.full((), mask.dropped, dtype=torch.int32, device=key.device)
            inputs[DROPPED] = dropped.expand(batch if cu_seq_lens_q is None else len(cu_seq_lens_q))
        elif self._counts_keys and sliding_window is not None and "read_index" in others:
            inputs[DROPPED] = dropped_by_pages(position_ids, cu_seq_lens_q, cu_seq_lens_k)
        dropout = self._dropout if self._dropout and module.training else dropout
        recipe = self._number, mask.left, mask.right, softcap, float(dropout), "deterministic" in asked, tuple(inputs)
        attend = getattr(_built, name := _build(*recipe))
        if mask.function is not None:
            attend = self._with_function(attend, name, mask)
            inputs.update(mask.offsets)
        alone = not (packed or inputs or asked or weighs or self._inputs or self._dropout) and mask.written is None
        layer = layer if alone and mask is attention_mask else None
        if layer is not None and (output := _repeat(mask, layer, name, query, key, value, call["scale"])) is not None:
            return output, None
        run = attend_packed if packed else functools.partial(attend_under, mask)
        output, weights = run(attend, query, key, value, call, asked.get("sinks"), weighs)
        if weights is not None and s_aux is not None and weighs_before_sinks(type(module)):
            weights = torch.nn.functional.normalize(weights, 1, -1, torch.finfo(weights.dtype).tiny)
        if layer is not None:
            _remember(mask, layer, name, query, key, value, call["scale"])
        return output, weights

    def _asked(self, module: torch.nn.Module, others: dict[str, Any], mask: Any) -> dict[str, Any]:
        """The further keywords that are meant for a layer's attention. One that cannot be honoured is refused."""
        asked = {}
        for name, value in others.items():
            if value is None or value is False or name in _NOT_FOR_ATTENTION or name in self._inputs:
                continue
            if is_for_attention(type(module), name):
                if name not in _HONOURED or (name == "block_indices" and mask is None):  # a mask says the same
                    raise Unavailable(
                        f'{name}: attnkit cannot honour it. Leave it out, or use the "eager" implementation.'
                    )
                asked[name] = value
        return asked

    def _own_inputs(self, module: torch.nn.Module, others: dict[str, Any]) -> dict[str, Any]:
        """The blueprint's run-time inputs."""
        inputs = {}
        for name, required in self._inputs.items():
            value = others[name] if name in others else getattr(module, name, None)
            if value is not None:
                inputs[name] = value
            elif required:
                raise InvalidInput(
                    f"{name}: the blueprint takes this input. Pass it to the model as a keyword, or make it an "
                    f"attribute of each {type(module).__name__}."
                )
        return inputs

    @torch.compiler.disable
    def _with_function(self, attend: Attention, name: str, mask: ModelMask) -> Attention:
        """The same attention, with the model's own mask function traced into it."""
        assert mask.function is not None
        if name not in mask.attentions:
            if (
                self._needs_end
                and mask.offsets["q_offset"] + mask.shape[2] != mask.offsets["kv_offset"] + mask.shape[3]
            ):
                raise Unavailable(
                    "blueprint: it reads q_pos or kv_len, but under this model's mask the last query is not at the "
                    "last key. Use a dynamic cache."
                )
            masks = [each for each in (attend.blueprint.mask, at_offsets(mask.function)) if each is not None]
            mask.attentions[name] = Attention(attend.blueprint, mask=masks)
        return mask.attentions[name]


@torch.compiler.assume_constant_result
def _build(*recipe: Any) -> str:
    """The name in `_built` of the attention for a layer's settings."""
    if recipe not in _names:
        attend = Attention(_compose(*recipe))
        name = f"attention_{id(attend)}"
        setattr(_built, name, attend)
        _names[recipe] = name
    return _names[recipe]


def _compose(
    number: int,
    left: int | None,
    right: int | None,
    softcap: float | None,
    dropout: float,
    deterministic: bool,
    inputs: tuple[str, ...],
) -> Blueprint:
    blueprint = after_dropped_keys(_blueprints[number]) if DROPPED in inputs else _blueprints[number]
    scores: list[Any] = [] if softcap is None else [Softcap(softcap)]
    scores += [score for name, score in _SCORES.items() if name in inputs]
    # An additive mask comes last, so that no score of the blueprint's can undo it.
    place = len(scores) - ("model_additive_mask" in inputs)
    scores[place:place] = blueprint.score
    masks: list[Any] = [mask for name, mask in _MASKS.items() if name in inputs]
    if right == 0:
        masks.insert(0, Causal() if left is None else SlidingWindow(left + 1))
    elif left is not None or right is not None:
        masks.insert(0, Window(left, right))
    if blueprint.mask is not None:
        masks.append(blueprint.mask)
    state: Any = blueprint.state
    if "model_sinks" in inputs:
        with_sinks = StateMembers.of(state or Softmax()).with_sinks
        if with_sinks is None or (state := with_sinks("model_sinks")) is None:
            raise Unavailable(
                f"s_aux: the model's sinks need a softmax without its own; the blueprint has {blueprint.state!r}."
            )
    deterministic = deterministic or blueprint.deterministic
    return attrs.evolve(blueprint, score=scores, mask=masks, state=state, dropout=dropout, deterministic=deterministic)


@torch.compiler.disable
def _remember(mask: ModelMask, layer: _Layer, name: str, q: Tensor, k: Tensor, v: Tensor, scale: Any) -> None:
    if (again := repeater_of(getattr(_built, name), q, k, v, scale)) is not None:
        mask.latest = layer[0], _repeaters.keep((name, scale), again), layer[1]


@torch.compiler.disable
def _repeat(mask: ModelMask, layer: _Layer, name: str, q: Tensor, k: Tensor, v: Tensor, scale: Any) -> Tensor | None:
    """The first layer of a pass has a new mask, but may make the call that it made in the pass before."""
    if (again := _repeaters.get((name, scale))) is None or (output := again(q, k, v)) is None:
        return None
    mask.latest = layer[0], again, layer[1]
    return output


def _dense(mask: Any, keys: int) -> dict[str, Tensor]:
    """A mask that a caller or a model has computed, as an input."""
    if isinstance(mask, ModelMask):
        if mask.hides_nothing:
            return {}
        mask = mask.dense()
    if (
        not isinstance(mask, Tensor)
        or not 0 < mask.ndim <= 4
        or not (mask.dtype is torch.bool or mask.is_floating_point())
    ):
        got = f"{mask.dtype} of shape {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        raise InvalidInput(
            f"attention_mask: expected a boolean or additive tensor of up to four dimensions; got {got}."
        )
    return {"model_mask" if mask.dtype is torch.bool else "model_additive_mask": mask[..., :keys]}


def _assume(mask: ModelMask, module: torch.nn.Module, causal: bool | None, window: int | None, packed: bool) -> None:
    """Fill in a mask for a layer that was given none, as FlashAttention would unless eager attention and SDPA agree."""
    if causal is None:
        causal = getattr(module, "is_causal", True) and knows_its_causality(type(module))
    if window is not None and (causal or packed or not is_model_layer(type(module))):
        mask.left = window - 1
    mask.right = 0 if causal else mask.left
    mask.may_be_packed = causal and mask.shape[2] == mask.shape[3] > 1


def _collects_attentions() -> bool:
    """Some models record their layers' weights by hooks, and do not hand `output_attentions` down."""
    collected = None if is_dynamo_compiling() else _collector.get()
    return any(name.endswith("attentions") for name in collected) if collected else False


def _select(call: dict[str, Any], indices: Tensor, query: Tensor, key: Tensor, masked: bool, dense: bool) -> None:
    """Gather the keys that each query lists, unless the model's mask of them is cheaper."""
    (_, heads, queries, _), (_, kv_heads, keys, _) = query.shape, key.shape
    indices = indices if indices.ndim == 4 else indices[:, None]
    long_lists = queries >= _TILE and indices.shape[3] * _TILE * kv_heads > keys * heads
    if not dense and not (masked and long_lists):
        call["selected"] = Selected(indices.masked_fill((indices < 0) | (indices >= keys), -1))
    elif not masked:
        visible = masking_utils.build_selection_mask(indices, keys)
        groups = visible.shape[1]
        call["inputs"]["model_mask"] = visible.repeat_interleave(heads // groups, 1) if groups > 1 else visible


def _sequences(mask: ModelMask, inputs: dict[str, Any], of_queries: Any, of_keys: Any, device: torch.device) -> Packed:
    """Sequences that lie end to end, row after row of the batch."""
    if of_queries is None or of_keys is None:
        raise InvalidInput("cu_seq_lens_q, cu_seq_lens_k: pass both, or neither.")
    placed = any(name.startswith("model_") and name != "model_sinks" for name in inputs)
    if placed or mask.function is not None or mask.written is not None:
        raise Unavailable(
            "cu_seq_lens_q: it cannot be combined with padding, a model's own mask or bias, or a static cache. "
            "Mark the sequences with position_ids instead."
        )
    return Packed(of_queries.to(device, torch.int32), of_keys.to(device, torch.int32))

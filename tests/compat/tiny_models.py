"""A tiny random model of any of Transformers' types, and inputs that it takes, both found by trial."""

import contextlib
import copy
import inspect
import itertools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

_GENERATORS = (
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
KINDS = sorted({kind for names in (*_GENERATORS, modeling_auto.MODEL_MAPPING_NAMES) for kind in names})
TOKENS = 12
_MOST_PARAMETERS = 40e6
_LAYERS = r"(num|n)_(?!feat_|kv_shared)(\w+_)?layers?|(en|de)coder_layers|depth"
# Sizes by the fields' names. Heads are alike in most models, so that their kernels are too.
_DEPTHS = {
    _LAYERS: 4,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)(_mlp)?|d_ff|d_inner|dim_feedforward": 32,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k": 2,
    r"n_group|topk_group|first_k_dense_replace|n_shared_experts": 1,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|index_topk": 8,
    r"max_position_embeddings": 512,
}
_WIDTHS = {
    r"(\w+_)?hidden_(size|dim)|d_model|n_embd|(\w+_)?embed(ding)?_(dim|size)|(emb_)?dim|projection_(dim|size)": 64,
    r"(swa_|encoder_|decoder_)?(num_|n_)?(attention_)?heads?": 4,
    r"(swa_|num_global_)?(num_)?(key_value|kv)_heads": 2,
    r"(\w+_)?head_(dim|size)|d_kv|d_head|kv_channels|\w+_lora_rank|\w*state_size|mamba_d_state": 16,
    r"qk_(nope|rope)_head_dim|rotary_dim|mamba_(n|num)_heads|mamba_chunk_size|chunk_size": 8,
    r"mamba_d_head": 16,
    r"mamba_d_ssm": 128,
    r"(\w+_)?vocab_size(_\w+)?": 512,
}
_UNGROUPED = {r"(swa_)?(num_)?(key_value|kv)_heads": 4}
_RECIPES = (_DEPTHS | _WIDTHS, _DEPTHS | _WIDTHS | _UNGROUPED, _DEPTHS, {_LAYERS: 1})
_GIVEN = {"attn_layer_indices": [1], "index_kpool": 4, "prediction_length": 4, "out_features": None, "out_indices": [0]}
_GIVEN |= {"default_language": "en_XX", "alibi": True, "use_relative_position_bias": True}
_UNSET = "vocab_size$|experts|moe_intermediate|^head_dim$|^num_key_value_heads$"
_DERIVED = ("model_type", "per_layer_config", "stage_names", "image_embedding_size", "qk_head_dim")


def _shrunk(config, recipe):
    fields = {name: _GIVEN.get(name, value) for name, value in config.to_dict().items() if name not in _DERIVED}
    if "qk_nope_head_dim" in fields:
        fields.pop("head_dim", None)
    depth = next((value for name, value in fields.items() if re.fullmatch(_LAYERS, name)), None)
    for name, value in list(fields.items()):
        sizes = [size for pattern, size in recipe.items() if re.fullmatch(pattern, name)]
        if isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
            fields[name] = _shrunk(inner, recipe)
        elif sizes and type(value) is int and value > 0:
            fields[name] = min(value, sizes[-1]) if re.fullmatch(_LAYERS, name) else sizes[-1]
        elif sizes and value is None and re.search(_UNSET, name):
            fields[name] = sizes[-1]
        elif name == "depths":
            fields[name] = [min(each, 2) for each in value]
        elif name == "num_kv_shared_layers":
            fields[name] = min(value, 2)
        elif name in ("conv_dim", "hidden_sizes") and isinstance(value, list | tuple) and len(recipe) > len(_DEPTHS):
            fields[name] = [64] * len(value)
        elif name == "image_size" and type(value) is type(fields.get("patch_size")) is int and "depths" not in fields:
            fields[name] = 4 * fields["patch_size"]
        elif name == "image_size" and "query_stride" in fields:  # among millions of pooled maxima, some nearly tie
            fields[name] = [128, 128]
        elif isinstance(value, list) and len(value) == depth and depth > recipe[_LAYERS]:  # keep each kind of layer
            kinds = [each for place, each in enumerate(value) if each not in value[:place]]
            fields[name] = (kinds * depth)[: recipe[_LAYERS]]
        elif re.search("token_(id|index)$", name) and type(value) is int and value > 500 and len(recipe) > len(_DEPTHS):
            fields[name] = 100 + value % 400
        if (
            name == "rope_parameters"
            and "mrope_section" in str(config.ignore_keys_at_rope_validation)
            and len(recipe) > len(_DEPTHS)
        ):
            half = int(8 * value.get("partial_rotary_factor", 1))
            fields[name] = {**value, "mrope_section": [half - 2 * (half // 3), half // 3, half // 3]}
    return type(config)(**fields)


def build(architecture, config, implementation):
    """No weight is left at zero, where it would hide its layer's attention."""
    torch.manual_seed(0)
    model = architecture._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)
    with torch.no_grad():
        for each in model.parameters():
            if each.is_floating_point():
                each += 0.5 * torch.randn_like(each) / max(each[0].numel() if each.ndim > 1 else 0, 25) ** 0.5
    return model.eval()


def _first(config, *names, default):
    configs = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    return next((value for each in configs for name in names if (value := getattr(each, name, None))), default)


def _batches(model):
    """Guesses at its inputs, the fullest first."""
    config, taken = model.config, inspect.signature(model.forward).parameters
    side = _first(config, "image_size", default=64)
    image = (_first(config, "num_channels", default=3), *((side, side) if isinstance(side, int) else side))
    bins, frames = _first(config, "num_mel_bins", "feature_size", default=80), _first(config, "num_frames", default=2)
    ids, kept = torch.randint(3, 20, (2, TOKENS)), torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS - 3]])
    text = [{"input_ids": ids, "attention_mask": kept.long()}]
    shapes = {
        "pixel_values": [image, (frames, *image)],
        "pixel_values_videos": [(frames, *image)],
        "input_values": [(4000,), (1, 4000), (_first(config, "max_length", default=64), bins)],
        "input_features": [(64, bins), (bins, 2 * _first(config, "max_source_positions", default=32)), (64, 160)],
        "past_values": [
            (_first(config, "context_length", default=64), _first(config, "num_input_channels", default=1))
        ],
    }
    others = [
        {name: torch.randn(2, *shape)}
        for name in shapes.keys() & taken.keys()
        for shape in shapes[name]
        if torch.Size(shape).numel() < 1e6 * 4
    ]
    text *= "input_ids" in taken
    decoding = {"decoder_input_ids": ids[:, :5]} if "decoder_input_ids" in taken else {}
    if grid := next((name for name in ("grid_thw", "image_grid_thw") if name in taken and not text), None):
        side, first = _first(config, "patch_size", default=14), next(iter(taken))
        patches = [(3 * frames * side**2,) for frames in (1, 2)] + [(3, side, side)]
        grids = torch.tensor([[1, 4, 4], [1, 2, 4]])
        others = [{first: torch.randn(24, *shape), grid: grids} for shape in patches]
    for batch in (*(x | y for x, y in itertools.product(text, others)), *text, *others):
        yield batch | decoding


def tiny(kind):
    """A model with eager attention and a batch that it runs on, or why there is none."""
    names = [each[kind] for each in (*_GENERATORS, modeling_auto.MODEL_MAPPING_NAMES) if kind in each]
    names, reasons = dict.fromkeys(name if isinstance(name, str) else name[0] for name in names), []

    @contextlib.contextmanager
    def trying():
        try:
            yield
        except Exception as error:
            reasons.append(f"{type(error).__name__}: {error}")

    for recipe, name in itertools.product(_RECIPES, names):
        with trying():
            architecture = getattr(transformers, name)
            config = _shrunk(architecture.config_class(), recipe)
            if _first(config, "hidden_size", default=0) > 1024:
                continue
            with torch.device("meta"):
                model = architecture._from_config(copy.deepcopy(config), attn_implementation="eager")
            if not any(re.search("Attention|Attn", type(each).__name__) for each in model.modules()):
                reasons.append("It has no attention.")
                break
            if model.num_parameters() > _MOST_PARAMETERS:
                raise ValueError("it is too large")
            model = build(architecture, config, "eager")
            for batch in _batches(model):
                with trying(), torch.no_grad():
                    model(**batch)
                    return model, config, batch
    return " | ".join(" ".join(each.split())[-130:] for each in dict.fromkeys(reasons)) or "Its inputs are unusual."

"""Check attention against float64 on the Q, K and V of every layer of a real language model.

    python examples/real_activations.py --save smollm2.safetensors    # downloads the model, 270 MB
    python examples/real_activations.py --load smollm2.safetensors    # needs neither the model nor a network

Trained models have attention sinks and outlying channels, which random tensors lack. The file holds q, k and v with
layers in place of the batch, so `attnkit run --input` reads it too.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

import attnkit as ak
from attnkit.components import Causal
from attnkit.testing import assert_accurate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 512
SIMULATED = ("gfx942", "gfx950")

# The Gettysburg Address (1863) and the opening of the Declaration of Independence (1776), both in the public domain.
TEXT = """\
Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, and \
dedicated to the proposition that all men are created equal.

Now we are engaged in a great civil war, testing whether that nation, or any nation so conceived and so dedicated, \
can long endure. We are met on a great battle-field of that war. We have come to dedicate a portion of that field, as \
a final resting place for those who here gave their lives that that nation might live. It is altogether fitting and \
proper that we should do this.

But, in a larger sense, we can not dedicate -- we can not consecrate -- we can not hallow -- this ground. The brave \
men, living and dead, who struggled here, have consecrated it, far above our poor power to add or detract. The world \
will little note, nor long remember what we say here, but it can never forget what they did here. It is for us the \
living, rather, to be dedicated here to the unfinished work which they who fought here have thus far so nobly \
advanced. It is rather for us to be here dedicated to the great task remaining before us -- that from these honored \
dead we take increased devotion to that cause for which they gave the last full measure of devotion -- that we here \
highly resolve that these dead shall not have died in vain -- that this nation, under God, shall have a new birth of \
freedom -- and that government of the people, by the people, for the people, shall not perish from the earth.

When in the Course of human events, it becomes necessary for one people to dissolve the political bands which have \
connected them with another, and to assume among the powers of the earth, the separate and equal station to which the \
Laws of Nature and of Nature's God entitle them, a decent respect to the opinions of mankind requires that they \
should declare the causes which impel them to the separation.

We hold these truths to be self-evident, that all men are created equal, that they are endowed by their Creator with \
certain unalienable Rights, that among these are Life, Liberty and the pursuit of Happiness. That to secure these \
rights, Governments are instituted among Men, deriving their just powers from the consent of the governed, That \
whenever any Form of Government becomes destructive of these ends, it is the Right of the People to alter or to \
abolish it, and to institute new Government, laying its foundation on such principles and organizing its powers in \
such form, as to them shall seem most likely to effect their Safety and Happiness.
"""


def record_activations() -> dict[str, torch.Tensor]:
    """The model's q, k and v as [layers, heads, tokens, dim] in bfloat16, after rotary embedding."""
    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    layers: list[Sequence[torch.Tensor]] = []

    def record(module: torch.nn.Module, *tensors: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
        layers.append(tensors[:3])
        out = torch.nn.functional.scaled_dot_product_attention(*tensors[:3], is_causal=True, enable_gqa=True)
        return out.transpose(1, 2), None

    AttentionInterface.register("recording", record)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids[:, :TOKENS]
    model = AutoModel.from_pretrained(MODEL, attn_implementation="recording", dtype=torch.float32)
    with torch.no_grad():
        model(tokens, use_cache=False)
    return {name: torch.cat(each).bfloat16() for name, each in zip("qkv", zip(*layers, strict=True), strict=True)}


def check(place: str, layer: int, tensors: dict[str, torch.Tensor], device: str) -> None:
    """Attend over one layer's tensors, and raise unless the result obeys the accuracy rule."""
    attend = ak.Attention(mask=Causal())
    q, k, v = (tensors[name][layer : layer + 1].to(device) for name in "qkv")
    out, lse = attend(q, k, v, return_lse=True)
    error, allowed = assert_accurate(out, attend, q, k, v, lse=lse)
    print(f"layer {layer:2} on {place}: error {error:.2e}, of {allowed:.2e} allowed")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the tensors to a .safetensors file")
    parser.add_argument("--load", type=Path, metavar="FILE", help="read them from one, instead of running the model")
    options = parser.parse_args(arguments)
    try:
        tensors = load_file(options.load) if options.load else record_activations()
        if options.save:
            save_file(tensors, options.save)
    except (OSError, SafetensorError) as error:
        raise SystemExit(f"the activations are not available: {error}") from None
    if tensors.keys() != set("qkv"):
        raise SystemExit(f"{options.load}: expected the tensors q, k and v; got {', '.join(tensors)}.")

    device, layers = "cuda" if torch.cuda.is_available() else "cpu", len(tensors["q"])
    for layer in range(layers):
        check(torch.cuda.get_device_name() if device == "cuda" else "the CPU", layer, tensors, device)
    for target in SIMULATED:
        try:
            with ak.simulate(target):
                check(f"simulated {target}", layers // 2, tensors, "cpu")
        except ak.Unavailable as error:
            print(f"skipped simulated {target}: {error}")


if __name__ == "__main__":
    main()

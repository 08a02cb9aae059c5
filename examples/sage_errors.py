"""Measure each mode of Sage attention against float64, on the Q, K and V of every layer of a real language model.

    python examples/real_activations.py --save smollm2.safetensors
    python examples/sage_errors.py smollm2.safetensors --target gfx942

With a target, that chip's kernels are interpreted, so that their roundings count. Without one, they run on this
machine. The error is the norm of the difference over that of the result, for each layer.
"""

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file

import attnkit as ak
from attnkit.components import Causal
from attnkit.ops import quantise, sage_attention
from attnkit.testing import reference

MODES = ("kv_16bit", "qk_int8", "qk_int8_pv_fp8", "all_fp8", "kv_fp8", "kv_int8", "kv_int4")


def layer_errors(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, block: int) -> dict[str, float]:
    exact, _ = reference(ak.Attention(mask=Causal()), q, k, v)
    results = {mode: sage_attention(q, k, v, mode=mode, block=block, causal=True) for mode in MODES}
    results["qk_int8, keeping K's mean"] = sage_attention(q, quantise(k, block=block), v, block=block, causal=True)
    return {name: float((out - exact).norm() / exact.norm()) for name, out in results.items()}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="q, k and v, with layers in place of the batch")
    parser.add_argument("--target", help="the chip to interpret")
    parser.add_argument("--block", type=int, default=128, help="the tokens that share a scale")
    options = parser.parse_args(arguments)
    tensors = load_file(options.file, "cuda" if torch.cuda.is_available() and not options.target else "cpu")
    with ak.interpret(options.target) if options.target else contextlib.nullcontext():
        layers = [
            layer_errors(*each, options.block) for each in zip(*(tensors[x].split(1) for x in "qkv"), strict=True)
        ]
    for name in layers[0]:
        errors = torch.tensor([layer[name] for layer in layers])
        print(f"{name:26} mean {errors.mean():6.2%}   worst layer {errors.max():6.2%}")


if __name__ == "__main__":
    main()

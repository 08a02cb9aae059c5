"""In the machine code, nothing touches the registers of a warpgroup product while it runs.

Correct PTX does not ensure that, and the race is too brief for small problems to show it on a GPU.
"""

import re
import subprocess
from importlib import metadata

import pytest
import torch

import attnkit as ak
from attnkit import components as c

pytest.importorskip("cuda.bindings")

_INSTRUCTION = re.compile(r"\s*(?:(\.L\w+):|/\*[0-9a-f]+\*/\s+(@\S+\s+)?([\w.]+)\s*([^;]*);)")
_STORES = ("ST", "RED", "UTMA", "UBLK")


def disassemble(binary, folder):
    try:
        (tool,) = (file.locate() for file in metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    except metadata.PackageNotFoundError:
        pytest.skip("nvdisasm is not installed")
    (folder / "kernel.cubin").write_bytes(binary)
    return subprocess.run([tool, "-c", folder / "kernel.cubin"], capture_output=True, text=True, check=True).stdout


def registers(operand, count=1):
    return {int(first) + i for first in re.findall(r"\bR(\d+)", operand) for i in range(count)}


def written(name, operands):
    if name.startswith(_STORES):
        return set()
    width = 4 if re.search(r"\.128|^LDSM.*\.4$", name) else 2 if re.search(r"\.64|\.WIDE|^CS2R$|\.2$", name) else 1
    results = [each for each in operands if not re.fullmatch(r"U?P[\dT]", each)][:1]
    is_compare = "SETP" in name or name.startswith(("R2", "FCHK"))
    return set() if is_compare or not results or "[" in results[0] else registers(results[0], width)


def races(listing):
    """The instructions that, on some path, write a running product's operand or use its sums."""
    code = [match.groups() for match in map(_INSTRUCTION.match, listing.splitlines()) if match]
    labels = {label: at for at, (label, *_) in enumerate(code) if label}
    # The groups in flight, as (register, whether it holds sums). The last is still open.
    paths, seen, found = [(0, (frozenset(),))], set(), set()
    while paths:
        at, groups = path = paths.pop()
        if path in seen or at == len(code):
            continue
        seen.add(path)
        label, guard, name, text = code[at]
        name, operands = name or "", [each.strip() for each in (text or "").split(",")]
        if product := re.match(r"[HIQ]GMMA\.64x(\d+)", name):
            used = {(each, True) for each in registers(operands[0], int(product[1]) // 2)}
            used |= {(each, False) for each in registers(operands[1], 4)}
            groups = (*groups[:-1], groups[-1] | used, *[frozenset()] * ("gsb0" in operands))
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[1], 16) :]
        elif not label:
            touched = {(each, False) for each in written(name, operands)} | {(each, True) for each in registers(text)}
            if any(touched & group for group in groups):
                found.add(f"{name} {text}".strip())
        if name.startswith("BRA"):
            paths.append((labels[re.search(r"\.L\w+", text)[0]], groups))
        if guard or len(operands) > 1 or not name.startswith(("BRA", "EXIT", "RET")):
            paths.append((at + 1, groups))
    return found


@pytest.mark.parametrize(
    ("instruction", "is_race"),
    [("FADD R9, R1, R2", True), ("FADD R1, R27, R2", True), ("LDS.64 R7, [R1]", True), ("FADD R12, R9, R28", False)],
)
def test_a_race_is_found_only_before_the_wait(instruction, is_race):
    def listing(*lines):
        return "\n".join(line if line.endswith(":") else f"/*0*/ {line} ;" for line in lines)

    start, wait = "HGMMA.64x8x16.F32.BF16 R24, R8, gdesc[UR8], R24, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x0"
    assert bool(races(listing(start, "@P0 BRA `(.L_x_0)", wait, ".L_x_0:", instruction))) == is_race
    assert not races(listing(start, wait, instruction))


LATENT = {"head_dim": 576, "value_dim": 512, "shared_values": True, "q_len": 1, "kv_len": 4096, "sequences": "paged"}
INT8 = {"kv_dtype": torch.int8, "value_dtype": torch.bfloat16, "inputs": {"scale": torch.ones(1, 1, 8)}}
BY_BLOCK = c.Dequantise(per="token", token_group=128)
KERNELS = {
    "causal": ({"mask": c.Causal()}, {}),
    "full": ({}, {}),
    "paged": ({"mask": c.Causal()}, {"sequences": "paged"}),
    "variant": ({"score": [c.Softcap(30.0), c.Alibi()], "mask": c.SlidingWindow(512)}, {}),
    "tensor-mask": ({"mask": c.TensorMask()}, {}),
    "sigmoid": ({"state": c.Sigmoid()}, {}),
    "softpick": ({"state": c.Softpick(), "mask": c.Causal()}, {}),
    "head-64": ({"mask": c.Causal()}, {"head_dim": 64}),
    "head-256": ({"mask": c.Causal()}, {"head_dim": 256}),
    "fp8": ({}, {"q_dtype": torch.float8_e4m3fn, "kv_dtype": torch.float8_e4m3fn}),
    "int8": ({"query_reader": c.Quantise(), "key_reader": BY_BLOCK, "mask": c.Causal()}, INT8),
    "latent": ({"mask": c.Causal()}, LATENT | {"page_size": 64}),
    "latent-variant": ({"score": c.Softcap(30.0), "mask": c.SlidingWindow(512), "state": c.Softpick()}, LATENT),
    "latent-fp8": ({"mask": c.Causal()}, LATENT | {"kv_dtype": torch.float8_e4m3fn}),
    "backward": ({"mask": c.Causal()}, {"backward": True}),
    "float32": ({"mask": c.Causal()}, {"dtype": torch.float32}),
    "float32-alone": ({}, {"dtype": torch.float32, "head_dim": 384, "value_dim": 128}),
}


def check(fields, problem, folder):
    program = ak.Attention(**fields).emit("sm_90", **{"head_dim": 128, "dtype": torch.bfloat16, **problem})
    kernels = (program.backward or program).kernels
    compiled = [kernel.compile() for kernel in kernels if "wgmma" in kernel.source]
    assert compiled
    for each in compiled:
        assert "serialized" not in each.log
        assert not races(disassemble(each.binary, folder))


def test_weights_that_are_rounded_under_a_product_keep_out_of_its_registers(tmp_path):
    check({"mask": c.Causal()}, {"sequences": "packed"}, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_default_kernels_leave_running_products_alone(name, tmp_path):
    check(*KERNELS[name], tmp_path)

"""Exports against AMD's own software, where ROCM_PATH, or else the conda environment, has it. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def installed(file):
    for root in filter(None, map(os.environ.get, ("ROCM_PATH", "CONDA_PREFIX"))):
        if (Path(root) / file).exists():
            return Path(root) / file
    pytest.skip(f"needs {file} under ROCM_PATH or CONDA_PREFIX")


# hipRTC 6.3 crashes on gfx950.
@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx1100"])
def test_exported_source_compiles_under_hiprtc(attnkit, clang, target):
    library = installed("lib/libhiprtc.so")
    assert attnkit(f"emit gemma2 --target {target} --head-dim 32 --backward -o .").status == 0
    assert attnkit(f"emit llama --target {target} --head-dim 32 --page-size 16 --q-len 1 -o serving").status == 0
    for path in [*Path().glob("*.json"), *Path("serving").glob("*.json")]:
        manifest = json.loads(path.read_text())
        for kernel in manifest["kernels"]:
            files, flags = (
                [path.parent / kernel["files"]["source"], "code"],
                [f"--offload-arch={target}", *manifest["compiler_flags"]],
            )
            command = [sys.executable, "-P", Path(__file__).with_name("hiprtc.py"), library, *files, *flags]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            assert done.returncode == 0, done.stderr
            assert f"{kernel['name']}.kd".encode() in Path("code").read_bytes()


def test_the_launcher_compiles_against_hip_s_own_header(compile_user):
    header = installed("include/hip/hip_runtime_api.h")
    compile_user("-fsyntax-only", "-D__HIP_PLATFORM_AMD__", "-isystem", header.parents[1])

"""The probes that guard the first launch on an AMD chip, through the stand-in libamdhip64."""

import uuid

import pytest
import torch

import attnkit as ak
from attnkit.ops.modes import running_on
from attnkit.runtime import first_launch
from attnkit.runtime.compilers import toolchain
from attnkit.testing import assert_accurate
from tests.runtime.simulated_hip import exchange_operands, install

ATTEND = ak.Attention()
Q, K, V = torch.randn(3, 1, 1, 40, 16, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.fixture
def runtime(monkeypatch):
    monkeypatch.delenv(first_launch.SWITCH, raising=False)
    runtime = install(monkeypatch)
    runtime.chip += f":{uuid.uuid4()}"  # No earlier run vouches for it, and compiled kernels stay cached.
    return runtime


def attend(runtime):
    """As a new process would. Returns the output, and whether the chip was probed."""
    runtime.launched.clear()
    with running_on(runtime.executor()):
        out = ATTEND(Q, K, V)
    assert runtime.launched[-1] == "attnkit_forward"
    return out, "attnkit_probe_products" in runtime.launched


def test_a_sound_chip_is_probed_once_and_then_attends(runtime):
    out, probed = attend(runtime)
    assert probed
    assert_accurate(out, ATTEND, Q, K, V)
    assert not attend(runtime)[1]


def test_another_driver_or_compiler_is_probed_afresh(runtime, monkeypatch):
    attend(runtime)
    runtime.version += 1
    assert attend(runtime)[1]
    monkeypatch.setattr(first_launch, "toolchain", type("Newer", (), vars(toolchain) | {"identity": lambda path: "2"}))
    assert attend(runtime)[1]


def test_another_attnkit_is_probed_afresh(runtime, monkeypatch, tmp_path):
    attend(runtime)
    monkeypatch.setattr(first_launch, "_PACKAGE", tmp_path)
    assert attend(runtime)[1]


def test_a_wrong_matrix_product_is_refused_every_time(runtime):
    runtime.damage = exchange_operands
    for _ in range(2):
        with pytest.raises(ak.Unavailable, match=r"(?s)failed 3 of.*mfma 32x32x8 bfloat16.*attnkit doctor"):
            attend(runtime)
        assert "attnkit_forward" not in runtime.launched


def test_the_switch_skips_the_probes_and_vouches_for_nothing(runtime, monkeypatch):
    monkeypatch.setenv(first_launch.SWITCH, "1")
    assert not attend(runtime)[1]
    monkeypatch.setenv(first_launch.SWITCH, "0")
    assert attend(runtime)[1]


def test_a_capture_is_never_probed_and_works_after_prepare(runtime):
    runtime.capturing = True
    with pytest.raises(ak.Unavailable, match=r"graph capture.*prepare"):
        attend(runtime)
    assert runtime.launched == []
    runtime.capturing = False
    with running_on(runtime.executor()):
        ATTEND.prepare(head_dim=16, dtype=torch.bfloat16)
    runtime.capturing = True
    assert not attend(runtime)[1]


def test_probing_leaves_the_random_state_alone_and_ignores_the_default_device(runtime):
    state = torch.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        assert attend(runtime)[1]
    assert torch.equal(state, torch.get_rng_state())

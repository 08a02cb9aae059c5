"""A Hopper matrix product: a producer fills a ring by bulk loads, and two consumers multiply from it."""

import pytest
import torch

from attnkit import dsl
from attnkit._errors import LaunchError
from attnkit.layout import Axis, MemoryLayout, register
from attnkit.targets import DType, get_target
from tests.dsl.harness import along, declare, run

HOPPER = get_target("sm_90")
WGMMA = next(each for each in HOPPER.instructions if each.asynchronous and each.dtype is DType.bfloat16)
M, N, K = Axis("m", WGMMA.c_m), Axis("n", [*WGMMA.c_n, register(2)]), Axis("k", WGMMA.k)
A = torch.randint(-3, 4, (128, 75)).bfloat16()
B = torch.randint(-3, 4, (13, 75)).bfloat16()


def multiply(*, consumers=8, acquire=True, release_early=False, wait_for_data=True, extra_loads=0):
    out = torch.zeros(128, 13)
    with dsl.kernel("gemm", HOPPER, 12) as kernel:
        a, b = declare("a", A), declare("b", B)
        ring = dsl.SharedBuffer("ring", DType.bfloat16, MemoryLayout.rows(("n", 16), ("k", 16)), 2)
        full, empty = dsl.Signal("full", 2, 1), dsl.Signal("empty", 2, consumers)
        steps = dsl.ceil_div(a.size(1), 16)
        with dsl.role(0, 4):
            for step in dsl.loop(steps + extra_loads):
                if acquire:
                    empty.wait(step % 2, step // 2 % 2 ^ 1)
                ring[step % 2].bulk_load(b.load(dsl.iota(along("n", 16)), step * 16 + dsl.iota(along("k", 16))), full)
        for half in range(2):
            with dsl.role(4 + 4 * half, 4):
                rows, total = 64 * half + dsl.iota(M), dsl.Variable.of("total", dsl.full(0, DType.float32, M, N))
                for step in dsl.loop(steps):
                    if wait_for_data or half == 0:
                        full.wait(step % 2, step // 2 % 2)
                    held = a.load(rows, step * 16 + dsl.iota(K), bounded=[1])
                    pending = dsl.product(total, held, ring[step % 2], over=K, instruction=WGMMA)
                    if not release_early:
                        pending.wait()
                    empty.arrive(step % 2)
                    pending.wait()
                declare("out", out, True).store(total.get(), rows, dsl.iota(N), bounded=[1])
    run(kernel, a=A, b=B, out=out)
    return out


def test_a_sound_pipeline_multiplies():
    assert torch.equal(multiply(), A.float() @ B.float().t())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"consumers": 12}, r"deadlock(.|\n)*'empty', whose phase 0 has 8 of 12 arrivals"),
        ({"consumers": 2}, "takes 2 arrivals; this makes 4"),
        ({"consumers": 4}, "overwrites slot 0 of 'ring' after a read|deadlock|not been waited for"),
        ({"acquire": False}, "overwrites slot 0 of 'ring' after a copy that has not been waited for"),
        ({"release_early": True}, "overwrites slot 0 of 'ring' after a read"),
        ({"wait_for_data": False}, "reads slot 0 of 'ring' after a write"),
        ({"extra_loads": 1}, "the cube ends while this copy"),
    ],
)
def test_a_synchronisation_mistake_is_reported(mistake, message):
    with pytest.raises(LaunchError, match=message):
        multiply(**mistake)

import re

import pytest


def standings(output):
    return {name: rest for name, rest in re.findall(r"^  (\w+) +priority \d+ +(.*)$", output, re.MULTILINE)}


def test_it_gives_the_winner_and_each_rejection(attnkit):
    found = standings(attnkit("explain llama --target sm_80 --objective determinism").output)
    assert found["ampere"].startswith("chosen")
    assert found["hopper"] == "rejected  it needs sm_90 or newer, not sm_80"
    assert found["portable"] == "fits      but ampere has a higher priority"


def test_it_sees_overrides(attnkit, monkeypatch):
    monkeypatch.setenv("ATTNKIT_ROUTINE", "portable")
    found = standings(attnkit("explain llama --target gfx942").output)
    assert found["portable"] == "chosen    ATTNKIT_ROUTINE asks for it"
    assert found["cdna"] == "fits      but ATTNKIT_ROUTINE asks for portable"


def test_it_fails_as_a_call_would(attnkit, monkeypatch):
    monkeypatch.setenv("ATTNKIT_ROUTINE", "hopper")
    status, output, errors = attnkit("explain llama --target gfx942")
    assert (status, "chosen" in output, "cannot serve on gfx942" in errors) == (1, False, True)


def test_it_explains_a_gemm(attnkit):
    output = attnkit("explain --gemm 8192 8192 8192 --target gfx950").output
    assert standings(output)["gemm_gfx950"].startswith("chosen") and "256 x 256" in output
    assert standings(output)["gemm_portable"] == "fits      but gemm_gfx950 has a higher priority"
    found = standings(attnkit("explain --gemm 8192 8192 8191 --target gfx950 --dtype float16").output)
    assert found["gemm_gfx950"] == "rejected  it needs aligned to be True, not False"
    assert found["gemm_portable"].startswith("chosen") and "cdna" not in found
    assert re.search(r"gemm_gfx950 +priority 14 +gemm +amd", attnkit("list routine").output)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "either"),
        ("llama --gemm 1 1 1", "either"),
        ("--gemm 1 1 -1", "sizes run from 0"),
        ("--gemm 1 1 1 --dtype float32", "float16 or bfloat16"),
        ("--gemm 1 1 1 --heads 2", "only --dtype"),
    ],
)
def test_it_refuses_what_is_no_gemm(attnkit, arguments, message):
    status, _, errors = attnkit(f"explain {arguments}")
    assert status != 0 and message in errors

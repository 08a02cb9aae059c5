import re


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

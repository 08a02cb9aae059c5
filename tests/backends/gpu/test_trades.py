"""Lanes that store dQ's runs in another order leave each where it would have been, and meet in no bank."""

import re

import numpy as np
import pytest
import torch

import attnkit as ak
from attnkit.backends.gpu import shared_memory

_STORE = re.compile(r"AK_SHARED_STORE\(u32x2, (d_query_base.*?), \(u32x2\{ak_bits\((.*?)\), ")


def stores(head):
    """Each printed store's byte address and first register, for every plane and lane."""
    program = ak.Attention().emit("sm_90", head_dim=head, dtype=torch.bfloat16, q_len=4096, backward=True)
    source, (plane, lane) = program.backward.source.replace(" / ", " // "), np.indices((8, 32))
    names = {"plane": plane, "lane": lane}
    for name, at, result in re.findall(r"int (d_query_offset\w*)\(.*\n.* at = (.*);\n  return (.*);", source):
        names[name] = eval(f"lambda c0, c1: (lambda at: {result})({at})")
    for name, value in re.findall(r"int (unit_\w+|d_query_base\w*) = (.*);", source):
        names[name] = eval(value, names)
    for address, word in _STORE.findall(source):
        bit, *registers = map(int, re.findall(r"(?<=& )\d+|(?<=\[)\d+", word if "?" in word else f"& 0 {word} {word}"))
        yield eval(address, names), np.where(lane & bit, *registers)


def placed(found):
    return {(unit, int(register[unit])): int(at[unit]) for at, register in found for unit in np.ndindex(at.shape)}


def turns(found):
    phases = (phase for at, _ in found for phase in at.reshape(-1, 16))
    return max(np.bincount(phase // 8 % 16).max() for phase in phases)


@pytest.mark.parametrize("head", [pytest.param(64, marks=pytest.mark.slow), 128])
def test_a_trade_changes_only_the_order(head, monkeypatch):
    traded = list(stores(head))
    monkeypatch.setattr(shared_memory, "find_trade", lambda *_: None)
    plain = list(stores(head))
    assert placed(traded) == placed(plain)
    assert (turns(traded), turns(plain)) == (1, 2)

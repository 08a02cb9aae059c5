import pytest
import torch

import attnkit as ak


@pytest.fixture
def interpreted():
    """Runs a test through the interpreter, which needs no compiler, from a fixed seed."""
    torch.manual_seed(0)
    with ak.interpret():
        yield

import pytest
import torch
from support import Ops


@pytest.fixture
def ops():
    """The Triton back end. New tensors are made on its device."""
    bound = Ops("triton")
    with torch.device(bound.device):
        yield bound

"""on_a_device.py, on a stand-in for a GPU and on each real one."""

import pytest
import torch
from helpers import python

HAS_SPARE = hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend")
DEVICES = {"": HAS_SPARE, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


@pytest.mark.parametrize("device", [name for name, is_here in DEVICES.items() if is_here])
def test_on_another_device(device):
    assert "passed" in python("-m", "pytest", "-q", "tests/on_a_device.py", env={"TINYLM_DEVICE": device}).stdout

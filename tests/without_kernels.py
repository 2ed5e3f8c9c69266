"""A pytest plugin that takes torch's private kernels away."""

import types

import torch

torch.ops.mkldnn = torch.ops.onednn = types.SimpleNamespace()
for name in ("_int_mm", "_weight_int8pack_mm"):
    if hasattr(torch, name):
        delattr(torch, name)

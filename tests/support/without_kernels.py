"""A pytest plugin that takes torch's private kernels away."""

import types

import torch

torch.ops.mkldnn = torch.ops.onednn = types.SimpleNamespace()
if hasattr(torch, "_weight_int8pack_mm"):
    del torch._weight_int8pack_mm

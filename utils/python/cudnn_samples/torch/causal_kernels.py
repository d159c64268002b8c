"""Handing PyTorch's tensors to our causal kernels."""

import functools

import torch
from torch import Tensor

from .._native import CausalKernels

MAX_WIDTH = 256
_kernels = functools.lru_cache(256)(CausalKernels)
# A CUDA graph may be replayed at any time, so what it captured is never dropped.
_captured: set[CausalKernels] = set()


def is_native(x: Tensor, weight: Tensor) -> bool:
    return x.is_cuda and x.itemsize <= 4 and x.numel() > 0 and weight.shape[1] <= MAX_WIDTH


def place(x: Tensor) -> tuple[int, int]:
    return x.device.index, torch._C._cuda_getCurrentRawStream(x.device.index)


def common_type(x: Tensor, *weights: Tensor | None) -> torch.dtype:
    return x.dtype if all(it is None or it.dtype == x.dtype for it in weights) else torch.float32


def packed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = tensor.to(dtype).contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def launch(
    tensors: list[Tensor],
    sizes: tuple[int, ...],
    channels_last: bool = False,
    silu: bool = False,
    proj_width: int | None = None,
) -> None:
    """`sizes` are the batch, the channels, the length and the width. The first tensor is x."""
    x, repeats = tensors[0], torch.are_deterministic_algorithms_enabled()
    kernels = _kernels(place(x), sizes, x.dtype, channels_last, silu, repeats, proj_width)
    if torch.cuda.is_current_stream_capturing():
        _captured.add(kernels)
    kernels.launch([(tensor.data_ptr(), tensor.nbytes) for tensor in tensors])

"""Causal conv1d as PyTorch operators, which choose between our kernels and the formulas."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._native import CausalKernels, CausalUpdate
from . import causal_formulas as formulas

MAX_WIDTH = 256
_kernels = functools.lru_cache(256)(CausalKernels)
_update_kernel = functools.cache(CausalUpdate)
# A CUDA graph may be replayed at any time, so what it captured is never dropped.
_captured: set[CausalKernels] = set()


def _is_native(x: Tensor, weight: Tensor) -> bool:
    return x.is_cuda and x.itemsize <= 4 and x.numel() > 0 and weight.shape[1] <= MAX_WIDTH


def _place(x: Tensor) -> tuple[int, int]:
    return x.device.index, torch._C._cuda_getCurrentRawStream(x.device.index)


def _is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and x.stride(2) != 1


def _empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if _is_channels_last(x):
        return x.new_empty(x.mT.shape, dtype=dtype).mT
    return x.new_empty(x.shape, dtype=dtype)


def _laid_out(tensor: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
    """Packed and aligned, with no copy if it is already."""
    is_packed = (tensor.mT if _is_channels_last(like) else tensor).is_contiguous()
    if is_packed and tensor.dtype == dtype and tensor.data_ptr() % 16 == 0:
        return tensor
    return _empty_like(like, dtype).copy_(tensor)


def _aligned(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = tensor.to(dtype).contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _prepare(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool
) -> tuple[CausalKernels, list[Tensor]]:
    """The kernels take one type, so where the weights have another, everything is f32."""
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    dtype = x.dtype if x.dtype == weight.dtype == bias.dtype else torch.float32
    is_last, repeats = _is_channels_last(x), torch.are_deterministic_algorithms_enabled()
    kernels = _kernels(_place(x), (*x.shape, weight.shape[1]), dtype, is_last, silu, repeats)
    if torch.cuda.is_current_stream_capturing():
        _captured.add(kernels)
    return kernels, [
        _laid_out(x, x, dtype),
        _aligned(weight.T if is_last else weight, dtype),
        _aligned(bias, dtype),
    ]


def _addresses(tensors: list[Any]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


@torch.library.custom_op("cudnn_samples::causal_conv1d", mutates_args=())
def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool
) -> Tensor:
    if seq_idx is not None or not _is_native(x, weight):
        return _empty_like(x).copy_(formulas.forward(x, weight, bias, seq_idx, silu))
    kernels, inputs = _prepare(x, weight, bias, silu)
    y = _empty_like(x, inputs[0].dtype)
    kernels.forward(_addresses(inputs), y.data_ptr())
    return _laid_out(y, x, x.dtype)


@torch.library.custom_op("cudnn_samples::causal_conv1d_backward", mutates_args=())
def backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool
) -> list[Tensor]:
    if seq_idx is not None or not _is_native(x, weight):
        dx, dweight, dbias = formulas.backward(dy, x, weight, bias, seq_idx, silu)
        dx = _empty_like(x).copy_(dx)
    else:
        kernels, inputs = _prepare(x, weight, bias, silu)
        dy, dx = _laid_out(dy, x, inputs[0].dtype), _empty_like(x, inputs[0].dtype)
        dweight, dbias = (x.new_empty(it.shape, dtype=torch.float32) for it in inputs[1:])
        kernels.backward(_addresses(inputs), dy.data_ptr(), _addresses([dx, dweight, dbias]))
        dx, dweight = _laid_out(dx, x, x.dtype), dweight.T if _is_channels_last(x) else dweight
    return [
        dx,
        weight.new_empty(weight.shape).copy_(dweight),
        dbias.to((weight if bias is None else bias).dtype),
    ]


@torch.library.custom_op("cudnn_samples::causal_conv1d_update", mutates_args=["states"])
def update(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    positions: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    y = x.new_empty(x.shape)
    if not x.numel():
        return y
    if not _is_native(x, weight) or states.dtype != x.dtype:
        return y.copy_(formulas.update(x, states, weight, bias, silu, positions, slots))
    dtype = (
        x.dtype
        if x.dtype == weight.dtype and (bias is None or bias.dtype == x.dtype)
        else torch.float32
    )
    w, b = (it if it is None else it.to(dtype).contiguous() for it in (weight, bias))
    slots, positions = (it if it is None else it.int().contiguous() for it in (slots, positions))
    kernel = _update_kernel(_place(x), *weight.shape, x.dtype, silu, dtype == torch.float32)
    strided = [(it.data_ptr(), it.shape, it.stride()) for it in (x, states)]
    kernel.launch(strided, _addresses([w, b, y, slots, positions]))
    return y


@backward.register_fake
def _gradients_like(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *_: object
) -> list[Tensor]:
    return [
        _empty_like(x),
        weight.new_empty(weight.shape),
        (weight if bias is None else bias).new_empty(len(weight)),
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:  # noqa: ANN401
    ctx.save_for_backward(*inputs[:4])
    ctx.silu = inputs[4]


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # noqa: ANN401
    x, weight, bias, seq_idx = ctx.saved_tensors
    dx, dweight, dbias = backward(dy, x, weight, bias, seq_idx, ctx.silu)
    return dx, dweight, None if bias is None else dbias, None, None


forward.register_fake(lambda x, *_: _empty_like(x))
forward.register_autograd(_differentiate, setup_context=_save)
update.register_fake(lambda x, *_: x.new_empty(x.shape))

"""Causal conv1d as PyTorch operators, which choose between our kernels and the formulas."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._native import CausalUpdate
from . import causal_formulas as formulas
from .causal_kernels import common_type, is_native, launch, packed, place

_update_kernel = functools.cache(CausalUpdate)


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


def _inputs(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """The kernels take one type, so where the weights have another, everything is f32."""
    dtype, bias = common_type(x, weight, bias), x.new_zeros(len(weight)) if bias is None else bias
    weight = weight.T if _is_channels_last(x) else weight
    return [_laid_out(x, x, dtype), packed(weight, dtype), packed(bias, dtype)]


@torch.library.custom_op("cudnn_samples::causal_conv1d", mutates_args=())
def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool
) -> Tensor:
    if seq_idx is not None or not is_native(x, weight):
        return _empty_like(x).copy_(formulas.forward(x, weight, bias, seq_idx, silu))
    inputs = _inputs(x, weight, bias)
    y = _empty_like(x, inputs[0].dtype)
    launch([*inputs, y], (*x.shape, weight.shape[1]), _is_channels_last(x), silu)
    return _laid_out(y, x, x.dtype)


@torch.library.custom_op("cudnn_samples::causal_conv1d_backward", mutates_args=())
def backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool
) -> list[Tensor]:
    if seq_idx is not None or not is_native(x, weight):
        dx, dweight, dbias = formulas.backward(dy, x, weight, bias, seq_idx, silu)
        dx = _empty_like(x).copy_(dx)
    else:
        inputs = _inputs(x, weight, bias)
        dy, dx = _laid_out(dy, x, inputs[0].dtype), _empty_like(x, inputs[0].dtype)
        dweight, dbias = (x.new_empty(it.shape, dtype=torch.float32) for it in inputs[1:])
        launch(
            [*inputs, dy, dx, dweight, dbias],
            (*x.shape, weight.shape[1]),
            _is_channels_last(x),
            silu,
        )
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
    if not is_native(x, weight) or states.dtype != x.dtype:
        return y.copy_(formulas.update(x, states, weight, bias, silu, positions, slots))
    dtype = common_type(x, weight, bias)
    w, b = (it if it is None else it.to(dtype).contiguous() for it in (weight, bias))
    slots, positions = (it if it is None else it.int().contiguous() for it in (slots, positions))
    kernel = _update_kernel(place(x), *weight.shape, x.dtype, silu, dtype == torch.float32)
    strided = [(it.data_ptr(), it.shape, it.stride()) for it in (x, states)]
    kernel.launch(
        strided, [0 if it is None else it.data_ptr() for it in (w, b, y, slots, positions)]
    )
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

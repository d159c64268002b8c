"""Hyena's back-to-back block as a PyTorch operator, for the calls that its one kernel takes."""

from typing import Any

import torch
from torch import Tensor

from .._native import CausalPass
from .causal_kernels import common_type, packed, place, sum_gradients
from .causal_operators import remembered

MAX_PROJ_WIDTH = 32


def _kernel(inputs: list[Tensor], is_backward: bool) -> CausalPass:
    (batch, dim, _, length), w_proj, w_mixer = inputs[0].shape, *inputs[1:3]
    call = (place(inputs[0]), (batch, dim, length, w_mixer.shape[1]), inputs[0].dtype, is_backward)
    width = w_proj.shape[2]
    return remembered((*call, width), lambda: CausalPass(*call, proj_width=width))


def _results(x: Tensor, *weights: Tensor) -> list[Tensor]:
    return [x.new_empty(x[:, :, 0].shape, dtype=common_type(x, *weights)) for _ in range(2)]


@torch.library.custom_op("cudnn_samples::b2b_causal_conv1d", mutates_args=())
def forward(x: Tensor, w_proj: Tensor, w_mixer: Tensor, skip: Tensor) -> list[Tensor]:
    """The mixer's result, which the backward pass needs, and the gated one."""
    inputs = [x, w_proj, w_mixer, skip]
    results = _results(*inputs)
    inputs = [packed(it, results[0].dtype) for it in inputs]
    _kernel(inputs, False).launch([it.data_ptr() for it in inputs + results], 0, 0)
    return results


@torch.library.custom_op("cudnn_samples::b2b_causal_conv1d_backward", mutates_args=())
def backward(inputs: list[Tensor], y: Tensor, dy: Tensor) -> list[Tensor]:
    tensors, sizes = [packed(it, y.dtype) for it in (*inputs, y, dy)], [it.numel() for it in inputs]
    dx = torch.empty_like(tensors[0])
    sums = sum_gradients(_kernel(tensors, True), [*tensors, dx], sizes[1:]).split(sizes[1:])
    both = zip(sums, inputs[1:], strict=True)
    return [dx.to(inputs[0].dtype), *(a.view(b.shape).to(b.dtype, copy=True) for a, b in both)]


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: list[Tensor]) -> None:  # noqa: ANN401
    ctx.mark_non_differentiable(output[0])
    ctx.save_for_backward(*inputs, output[0])


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor, ...]:  # noqa: ANN401
    *inputs, y = ctx.saved_tensors
    return tuple(backward(inputs, y, gradients[1]))


forward.register_fake(_results)
forward.register_autograd(_differentiate, setup_context=_save)
backward.register_fake(lambda inputs, *_: [it.new_empty(it.shape) for it in inputs])

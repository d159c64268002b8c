"""Hyena's back-to-back block as a PyTorch operator, for the calls that its one kernel takes."""

from typing import Any

import torch
from torch import Tensor

from .causal_kernels import common_type, launch, packed

MAX_PROJ_WIDTH = 32


def _launch(tensors: list[Tensor]) -> None:
    (batch, dim, _, length), w_proj, w_mixer = tensors[0].shape, *tensors[1:3]
    launch(tensors, (batch, dim, length, w_mixer.shape[1]), proj_width=w_proj.shape[2])


def _results(x: Tensor, *weights: Tensor) -> list[Tensor]:
    return [x.new_empty(x[:, :, 0].shape, dtype=common_type(x, *weights)) for _ in range(2)]


@torch.library.custom_op("cudnn_samples::b2b_causal_conv1d", mutates_args=())
def forward(x: Tensor, w_proj: Tensor, w_mixer: Tensor, skip: Tensor) -> list[Tensor]:
    """The mixer's result, which the backward pass needs, and the gated one."""
    inputs = [x, w_proj, w_mixer, skip]
    results = _results(*inputs)
    _launch([*(packed(it, results[0].dtype) for it in inputs), *results])
    return results


@torch.library.custom_op("cudnn_samples::b2b_causal_conv1d_backward", mutates_args=())
def backward(inputs: list[Tensor], y: Tensor, dy: Tensor) -> list[Tensor]:
    dtypes = [y.dtype] + [torch.float32] * 3
    gradients = [
        y.new_empty(it.shape, dtype=dtype) for it, dtype in zip(inputs, dtypes, strict=True)
    ]
    _launch([*(packed(it, y.dtype) for it in (*inputs, y, dy)), *gradients])
    return [gradient.to(it.dtype) for gradient, it in zip(gradients, inputs, strict=True)]


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: list[Tensor]) -> None:  # noqa: ANN401
    ctx.mark_non_differentiable(output[0])
    ctx.save_for_backward(*inputs, output[0])


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor, ...]:  # noqa: ANN401
    *inputs, y = ctx.saved_tensors
    return tuple(backward(inputs, y, gradients[1]))


forward.register_fake(_results)
forward.register_autograd(_differentiate, setup_context=_save)
backward.register_fake(lambda inputs, *_: [it.new_empty(it.shape) for it in inputs])

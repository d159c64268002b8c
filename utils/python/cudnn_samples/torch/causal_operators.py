"""Causal conv1d as PyTorch operators, which choose between our kernels and the formulas."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import causal_formulas as formulas
from . import causal_kernels as kernels
from .causal_kernels import form, is_native, place

T = TypeVar("T")
# By the form of its inputs, which passed the checks, each call that our kernels take.
known_calls: dict[Hashable, Any] = {}


def remembered(key: Hashable, make: Callable[[], T]) -> T:
    if (call := known_calls.get(key)) is None:
        if len(known_calls) > 4096:
            known_calls.clear()
        call = known_calls[key] = make()
    return call


def _convolve(inputs: tuple[Any, ...], silu: bool) -> kernels.Convolve:
    key = (*map(form, inputs), silu, place(inputs[0]))
    return remembered(key, lambda: kernels.Convolve(*inputs, silu=silu))  # type: ignore[misc]


def _empty_like(x: Tensor) -> Tensor:
    return kernels.empty_like(x, x.dtype, kernels.is_channels_last(x))


@torch.library.custom_op("cudnn_samples::causal_conv1d", mutates_args=())
def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool
) -> Tensor:
    inputs = (x, weight, bias, seq_idx)
    if is_native(x, weight, seq_idx):
        return _convolve(inputs, silu).forward(*inputs)
    return _empty_like(x).copy_(formulas.forward(*inputs, silu))


@torch.library.custom_op("cudnn_samples::causal_conv1d_backward", mutates_args=())
def backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool
) -> list[Tensor]:
    """dx, and one tensor with the weight's gradient and then the bias's."""
    inputs = (x, weight, bias, seq_idx)
    if is_native(x, weight, seq_idx):
        return _convolve(inputs, silu).backward(dy, *inputs)
    dx, dweight, dbias = formulas.backward(dy, *inputs, silu)
    return [_empty_like(x).copy_(dx), torch.cat([dweight.flatten(), dbias])]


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
    inputs = (x, states, weight, bias, positions, slots)
    if kernels.Update.takes(x, states, weight):
        key = (*map(form, inputs), silu, place(x))
        return remembered(key, lambda: kernels.Update(*inputs, silu=silu))(*inputs)
    y = x.new_empty(x.shape)
    if x.numel():
        y.copy_(formulas.update(x, states, weight, bias, silu, positions, slots))
    return y


@backward.register_fake
def _gradients_like(dy: Tensor, x: Tensor, weight: Tensor, *_: object) -> list[Tensor]:
    count, dtype = weight.numel() + weight.shape[0], torch.promote_types(x.dtype, torch.float32)
    return [_empty_like(x), x.new_empty(count, dtype=dtype)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:  # noqa: ANN401
    ctx.save_for_backward(*inputs[:4])
    ctx.silu = inputs[4]


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # noqa: ANN401
    x, weight, bias, seq_idx = inputs = ctx.saved_tensors
    if is_eager(x, weight, bias) and is_native(x, weight, seq_idx) and not torch.is_grad_enabled():
        dx, sums = _convolve(inputs, ctx.silu).backward(dy, *inputs)
    else:
        dx, sums = backward(dy, *inputs, ctx.silu)
    is_alike = bias is None or bias.dtype == weight.dtype
    dweight, dbias = (sums.to(weight.dtype) if is_alike else sums).split(
        [weight.numel(), weight.shape[0]]
    )
    dbias = None if bias is None else dbias.to(bias.dtype)
    return dx, dweight.view(weight.shape).to(weight.dtype), dbias, None, None, None


forward.register_fake(lambda x, *_: _empty_like(x))
forward.register_autograd(lambda *both: _differentiate(*both)[:5], setup_context=_save)
update.register_fake(lambda x, *_: x.new_empty(x.shape))

_PLAIN = (Tensor, torch.nn.Parameter, type(None))


def is_eager(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether nothing watches this call, so that it may skip PyTorch's slow dispatch."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in _PLAIN
        and type(weight) in _PLAIN
        and type(bias) in _PLAIN
        and x.is_cuda
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
        and not torch.autograd._profiler_enabled()
    )


class _Eager(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:  # noqa: ANN401
        _save(ctx, inputs, None)
        return inputs[5].forward(*inputs[:4])

    backward = staticmethod(_differentiate)


# It takes the operator's arguments and then their `Convolve`. `Function.apply` is a slower wrapper.
with_gradients = super(torch.autograd.Function, _Eager).apply

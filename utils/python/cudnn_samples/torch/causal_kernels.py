"""Handing PyTorch's tensors to our causal kernels. What a call needs is worked out only once."""

import functools
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from .._native import CausalPass, CausalUpdate

MAX_WIDTH = 256
# Up to this width the kernels take slices, f32 weights and packed sequences as they are.
SHORT = 8


def is_native(x: Tensor, weight: Tensor, seq_idx: Tensor | None = None) -> bool:
    widest = MAX_WIDTH if seq_idx is None else SHORT
    return x.is_cuda and x.itemsize <= 4 and x.numel() > 0 and weight.shape[1] <= widest


def place(x: Tensor) -> tuple[int, int]:
    return (index := x.get_device()), torch._C._cuda_getCurrentRawStream(index)


def form(tensor: Tensor | None) -> Hashable:
    """All that a kernel needs to know of a tensor, but its address."""
    if tensor is None:
        return None
    gpu, alignment = tensor.get_device(), tensor.data_ptr() % 16
    return tensor.shape, tensor.stride(), tensor.dtype, gpu, alignment, tensor.is_neg()


def common_type(x: Tensor, *weights: Tensor | None) -> torch.dtype:
    return x.dtype if all(it is None or it.dtype == x.dtype for it in weights) else torch.float32


def is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and x.stride(2) != 1


def empty_like(x: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
    if channels_last:
        return x.new_empty(x.mT.shape, dtype=dtype).mT
    return x.new_empty(x.shape, dtype=dtype)


def packed(tensor: Tensor, dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    """Packed and aligned, with no copy if it is already."""
    is_packed = (tensor.mT if channels_last else tensor).is_contiguous() and not tensor.is_neg()
    if is_packed and tensor.dtype == dtype and tensor.data_ptr() % 16 == 0:
        return tensor
    return empty_like(tensor, dtype, channels_last).copy_(tensor)


def sum_gradients(
    kernel: CausalPass, tensors: Sequence[Tensor | None], sizes: Sequence[int], numbers: int = 0
) -> Tensor:
    """Runs a backward kernel, and gives its weight gradients in f32, one after another."""
    repeats, total = torch.are_deterministic_algorithms_enabled(), sum(sizes)
    assert tensors[0] is not None
    sums = tensors[0].new_zeros([kernel.parts, total] if repeats else total, dtype=torch.float32)
    starts = [sums.data_ptr() + 4 * sum(sizes[:at]) for at in range(len(sizes))]
    kernel.launch([*map(_address, tensors), *starts], total * repeats, numbers)
    return sums.sum(0) if repeats else sums


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _converted(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else packed(tensor, dtype)


class Convolve:
    """The kernels for inputs of one `form`, on one stream."""

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool
    ) -> None:
        self.weight_type, is_short = common_type(x, weight, bias), weight.shape[1] <= SHORT
        self.dtype = x.dtype if is_short else self.weight_type
        self.channels_last = is_channels_last(x) or seq_idx is not None
        self.is_slice = is_short and is_channels_last(x) and not x.is_neg()
        inputs = (x, weight, bias, seq_idx)
        # The usual call converts nothing, and so need not look again.
        self.is_ready = all(a is b for a, b in zip(inputs, self._inputs(*inputs), strict=True))
        self.strides = (
            x.numel() // len(x),
            *((1, x.shape[1]) if self.channels_last else (x.shape[2], 1)),
        )
        self.is_like_x = x.stride() == self.strides
        strides = [x.stride(0) * (len(x) > 1), x.stride(2), x.data_ptr() % 16]
        self.kernel = functools.cache(
            functools.partial(
                CausalPass,
                place(x),
                (*x.shape, weight.shape[1]),
                self.dtype,
                silu=silu,
                channels_last=self.channels_last,
                f32_weights=self.weight_type != self.dtype,
                slice=strides if self.is_slice else None,
                is_numbered=seq_idx is not None,
            )
        )

    def _inputs(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        return (
            x if self.is_slice else packed(x, self.dtype, self.channels_last),
            packed(weight, self.weight_type),
            _converted(bias, self.weight_type),
            _converted(seq_idx, torch.int32),
        )

    def _result(self, x: Tensor) -> Tensor:
        return x.new_empty_strided(x.shape, self.strides)

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None
    ) -> Tensor:
        given = x
        if not self.is_ready:
            x, weight, bias, seq_idx = self._inputs(x, weight, bias, seq_idx)
        # `empty_like` has less to parse, and so is quicker.
        y = torch.empty_like(x) if self.is_like_x and self.is_ready else self._result(x)
        addresses = (x.data_ptr(), weight.data_ptr(), _address(bias), y.data_ptr())
        self.kernel(False).launch(addresses, 0, _address(seq_idx))
        return y if self.is_ready else packed(y, given.dtype, is_channels_last(given))

    def backward(
        self, dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None
    ) -> list[Tensor]:
        """dx, and the gradients of the weight and the bias as `sum_gradients` gives them."""
        *inputs, numbers = self._inputs(x, weight, bias, seq_idx)
        dy = packed(dy, self.dtype, self.channels_last)
        dx, sizes = self._result(dy), [weight.numel(), len(weight)]
        sums = sum_gradients(self.kernel(True), [*inputs, dy, dx], sizes, _address(numbers))
        return [packed(dx, x.dtype, is_channels_last(x)), sums]


class Update:
    """The kernel of a decode step for inputs of one `form`. x may lack its last axis."""

    def __init__(self, x: Tensor, states: Tensor, *others: Tensor | None, silu: bool) -> None:
        weight, bias, positions, _ = others
        assert weight is not None
        self.weight_type = common_type(x, weight, bias)
        self.is_ready = all(a is b for a, b in zip(others, self._others(*others), strict=True))
        tokens = x.unsqueeze(2) if x.dim() == 2 else x
        self.kernel = CausalUpdate(
            place(x),
            (*tokens.shape, weight.shape[1]),
            x.dtype,
            silu=silu,
            x_strides=tokens.stride(),
            states=states.shape[::2],
            state_strides=states.stride(),
            f32_weights=self.weight_type != x.dtype,
            has_rings=positions is not None,
            is_aligned=(x.data_ptr() | states.data_ptr()) % 16 == 0,
        )

    @staticmethod
    def takes(x: Tensor, states: Tensor, weight: Tensor) -> bool:
        is_plain = states.dtype == x.dtype and not (x.is_neg() or states.is_neg())
        return is_plain and is_native(x, weight)

    def _others(self, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        types = [self.weight_type] * 2 + [torch.int32] * 2
        return tuple(map(_converted, others, types))

    def __call__(self, x: Tensor, states: Tensor, *others: Tensor | None) -> Tensor:
        """The others are the weight, the bias, the positions and the slots."""
        weight, bias, positions, slots = others if self.is_ready else self._others(*others)
        y = torch.empty_like(x) if x.is_contiguous() else x.new_empty(x.shape)
        self.kernel.launch(
            (
                x.data_ptr(),
                states.data_ptr(),
                0 if weight is None else weight.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                y.data_ptr(),
                0 if slots is None else slots.data_ptr(),
                0 if positions is None else positions.data_ptr(),
            )
        )
        return y

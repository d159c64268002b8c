"""Causal conv1d in PyTorch's own operations, for the calls that our kernels do not take."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional


def _wide(tensor: Tensor, x: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(x.dtype, torch.float32))


def _taps(
    x: Tensor, width: int, seq_idx: Tensor | None
) -> Iterator[tuple[int, int, int, Tensor | None]]:
    """Each tap, its delay, how many results it reaches, and which it must leave."""
    for back in range(min(width, x.shape[2])):
        count = x.shape[2] - back
        apart = None if seq_idx is None else (seq_idx[:, back:] != seq_idx[:, :count]).unsqueeze(1)
        yield width - 1 - back, back, count, apart


def _without(values: Tensor, mask: Tensor | None) -> Tensor:
    """Multiplying by zero would let a NaN through."""
    return values if mask is None else values.masked_fill(mask, 0)


def _padding(seq_idx: Tensor | None) -> Tensor | None:
    return None if seq_idx is None else (seq_idx < 0).unsqueeze(1)


def _sums(x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None) -> Tensor:
    sums, weight = _wide(torch.zeros_like(x), x), _wide(weight, x)
    for tap, back, count, apart in _taps(x, weight.shape[1], seq_idx):
        sums[:, :, back:].addcmul_(_without(x[:, :, :count], apart), weight[:, tap, None])
    return sums if bias is None else sums.add_(bias[:, None])


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool
) -> Tensor:
    sums = _sums(x, weight, bias, seq_idx)
    return _without(functional.silu(sums) if silu else sums, _padding(seq_idx))


def backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool
) -> list[Tensor]:
    dsums, weight = _wide(dy, x), _wide(weight, x)
    if silu:
        dsums = torch.ops.aten.silu_backward(dsums, _sums(x, weight, bias, seq_idx))
    dsums, x = _without(dsums, _padding(seq_idx)), _without(x, _padding(seq_idx))
    dx, dweight = torch.zeros_like(dsums), torch.zeros_like(weight)
    for tap, back, count, apart in _taps(x, weight.shape[1], seq_idx):
        reached = _without(dsums[:, :, back:], apart)
        dx[:, :, :count].addcmul_(reached, weight[:, tap, None])
        dweight[:, tap] = (reached * _without(x[:, :, :count], apart)).sum((0, 2))
    return [dx, dweight, dsums.sum((0, 2))]


def update(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    positions: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    (count, dim, length), tokens, entries = (
        states.shape,
        x.shape[2],
        torch.arange(len(x), device=x.device),
    )
    slots = entries if slots is None else slots.long()
    is_real, slots = (slots >= 0) & (slots < count), slots.clamp(0, count - 1)
    old = states[slots]

    def turned(rings: Tensor, steps: Tensor) -> Tensor:
        places = (steps[:, None, None] + torch.arange(length, device=x.device)) % max(length, 1)
        return rings.gather(2, places.expand(-1, dim, -1))

    history = torch.cat([(old if positions is None else turned(old, positions)).to(x.dtype), x], 2)
    y, new = forward(history, weight, bias, None, silu)[:, :, length:], history[:, :, tokens:]
    new = new if positions is None else turned(new, -positions - tokens)
    # Padding repeats a real entry's write. Leaving it out would make the host wait for the GPU.
    writers = entries.where(is_real, is_real.int().argmax())
    states[slots[writers]] = new.to(old.dtype).where(is_real[:, None, None], old)[writers]
    return _without(y, ~is_real[:, None, None])

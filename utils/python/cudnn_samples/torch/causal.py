"""Causal conv1d, with the signatures of the package `causal_conv1d`."""

import torch
from torch import Tensor

from . import back_to_back
from . import causal_operators as operators
from .causal_kernels import Convolve, Update, form, is_native, place


def _require(
    name: str,
    tensor: Tensor | None,
    x: Tensor,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
) -> None:
    if tensor is None:
        return
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has the shape {tuple(tensor.shape)}, and must have {tuple(shape)}"
        )
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}, and x on {x.device}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} is {tensor.dtype}, and must be {' or '.join(map(str, dtypes))}")


FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)
IS_SILU = {None: False, "silu": True, "swish": True}


def _is_silu(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> bool:
    """Checks what both functions take."""
    if activation not in IS_SILU:
        raise NotImplementedError(f"activation is {activation!r}, and must be None, silu or swish")
    if x.dim() != 3 or weight.dim() != 2 or weight.shape[1] == 0:
        raise ValueError(
            f"x and weight have the shapes {tuple(x.shape)} and {tuple(weight.shape)}, "
            "and must be (batch, dim, length) and (dim, width)"
        )
    _require("x", x, x, x.shape, FLOATS)
    _require("weight", weight, x, (x.shape[1], weight.shape[1]), FLOATS)
    _require("bias", bias, x, (x.shape[1],), FLOATS)
    return IS_SILU[activation]


def _run(
    call: Convolve,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    silu: bool,
) -> Tensor:
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return operators.with_gradients(x, weight, bias, seq_idx, silu, call)
    return call.forward(x, weight, bias, seq_idx)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Filters each channel of x (batch, dim, length) with its row of weight (dim, width).

    `seq_idx` (batch, length) numbers packed sequences, and no tap reaches from one into another.
    A negative number marks padding, whose result is zero. States are (batch, dim, width − 1): the
    samples before x, and the last ones with x. `activation` is None, "silu" or "swish".
    """
    key = None
    if initial_states is None and not return_final_states and operators.is_eager(x, weight, bias):
        silu = IS_SILU.get(activation)
        key = (form(x), form(weight), form(bias), form(seq_idx), silu, place(x))
        if call := operators.known_calls.get(key):
            return _run(call, x, weight, bias, seq_idx, activation is not None)
    is_silu = _is_silu(x, weight, bias, activation)
    (batch, dim, length), kept = x.shape, weight.shape[1] - 1
    _require("seq_idx", seq_idx, x, (batch, length), INTEGERS)
    _require("initial_states", initial_states, x, (batch, dim, kept), FLOATS)
    _require("final_states_out", final_states_out, x, (batch, dim, kept), FLOATS)
    if seq_idx is not None and (initial_states is not None or return_final_states):
        raise ValueError("packed sequences (seq_idx) have no initial or final states")
    if key and is_native(x, weight, seq_idx):
        call = operators.remembered(key, lambda: Convolve(x, weight, bias, seq_idx, is_silu))
        return _run(call, x, weight, bias, seq_idx, is_silu)
    if initial_states is None:
        y = operators.forward(x, weight, bias, seq_idx, is_silu)
    else:
        both = [initial_states.to(x.dtype), x]
        x = torch.cat([it.mT for it in both], 1).mT if x.stride(1) == 1 else torch.cat(both, 2)
        y = operators.forward(x, weight, bias, None, is_silu)[:, :, kept:]
    if not return_final_states:
        return y
    last = x[:, :, max(x.shape[2] - kept, 0) :]
    last = torch.nn.functional.pad(last, (kept - last.shape[2], 0))
    return y, last if final_states_out is None else final_states_out.copy_(last)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Filters new tokens, (batch, dim) or (batch, dim, tokens), and moves `conv_state` on in place.

    The state is (batch, dim, length), of at least width − 1. With `cache_seqlens` (batch) it is a
    ring, and the next token goes to that place modulo its length. With `conv_state_indices` (batch)
    each entry uses that row of the state. One out of range is padding, whose result is zero.
    There is no gradient.
    """
    inputs, key = (x, conv_state, weight, bias, cache_seqlens, conv_state_indices), None
    if operators.is_eager(x, weight, bias) and type(conv_state) is Tensor:
        key = (*map(form, inputs), IS_SILU.get(activation), place(x))
        if call := operators.known_calls.get(key):
            torch._C._increment_version((conv_state,))
            return call(*inputs)
    tokens = x.unsqueeze(2) if x.dim() == 2 else x
    is_silu, (batch, dim, _) = _is_silu(tokens, weight, bias, activation), tokens.shape
    if conv_state.dim() != 3 or conv_state.shape[2] < weight.shape[1] - 1:
        raise ValueError(
            f"conv_state has the shape {tuple(conv_state.shape)}, "
            f"and must be (batch, dim, at least {weight.shape[1] - 1})"
        )
    slots = batch if conv_state_indices is None else len(conv_state)
    _require("conv_state", conv_state, x, (slots, dim, conv_state.shape[2]), FLOATS)
    _require("cache_seqlens", cache_seqlens, x, (batch,), INTEGERS)
    _require("conv_state_indices", conv_state_indices, x, (batch,), INTEGERS)
    with torch.no_grad():
        if key and Update.takes(x, conv_state, weight):
            operators.remembered(key, lambda: Update(*inputs, silu=is_silu))
        y = operators.update(
            tokens, conv_state, weight, bias, is_silu, cache_seqlens, conv_state_indices
        )
    return y.squeeze(2) if x.dim() == 2 else y


def b2b_causal_conv1d_fn(x: Tensor, w_proj: Tensor, w_mixer: Tensor, skip: Tensor) -> Tensor:
    """Hyena's back-to-back block, from x (batch, dim, 3, length) to (batch, dim, length).

    w_proj (dim, 3, width) filters x into p0, p1 and p2. With g = p1·p2, the result is
    p0·(g filtered with w_mixer + skip·g), where w_mixer is (dim, width) and skip is (dim).
    """
    if x.dim() != 4 or x.shape[2] != 3 or w_proj.dim() != 3 or w_proj.shape[2] == 0:
        raise ValueError("x must be (batch, dim, 3, length), and w_proj (dim, 3, width)")
    _is_silu(x[:, :, 0], w_mixer, None, None)
    _require("w_proj", w_proj, x, (x.shape[1], 3, w_proj.shape[2]), FLOATS)
    _require("skip", skip, x, (x.shape[1],), FLOATS)
    if is_native(x, w_mixer) and w_proj.shape[2] <= back_to_back.MAX_PROJ_WIDTH:
        return back_to_back.forward(x, w_proj, w_mixer, skip)[1].to(x.dtype)
    p = operators.forward(x.flatten(1, 2), w_proj.flatten(0, 1), None, None, False).view(x.shape)
    gate = p[:, :, 1] * p[:, :, 2]
    mixed = operators.forward(gate, w_mixer, None, None, False) + skip[:, None] * gate
    return (mixed * p[:, :, 0]).to(x.dtype)

"""A batch norm in f64."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .problem import (
    GRADIENTS,
    SHORT_NAMES,
    Piece,
    Problem,
    blocks,
    layout,
    listed,
    noise_of_sums,
    roundoff,
)

OPS = [
    "cudnn_batch_norm",
    "cudnn_batch_norm_backward",
    "native_batch_norm",
    "native_batch_norm_backward",
    "_native_batch_norm_legit",
]
Cut = tuple[slice, slice, slice]


def _with_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() > 2 else tensor.unsqueeze(2)


class BatchNorm(Problem):
    def __init__(self, named: dict[str, Any]) -> None:
        self.named, self.x, self.weight = named, _with_rows(named["input"]), named["weight"]
        self.dy = named.get("grad_out", named.get("grad_output"))
        self.is_backward = self.dy is not None
        self.is_training = named.get("training", named.get("train", True))
        self.eps = named.get("eps", named.get("epsilon"))
        self.results = GRADIENTS if self.is_backward else ["output"]
        self.inputs = [it for it in (self.x, self.dy, self.weight) if it is not None]
        self.layer = (self.x.shape,)

    def flags(self, result: str) -> str:
        n, c, *sizes = self.x.shape
        shape = [n, c, self.x[0, 0].numel() // sizes[-1], sizes[-1]]
        return (
            f"--family norm --kind batch --op {'backward' if self.is_backward else 'forward'} "
            f"--input {listed(shape)} --eps {self.eps} --dtype {SHORT_NAMES.get(self.x.dtype)} "
            f"--layout {layout(self.x)}"
        )

    def _channels(self, name: str, otherwise: float = 0.0) -> Tensor:
        values = self.named.get(name)
        if values is None:
            values = self.x.new_full([1], otherwise)
        return values.double().view(-1, *[1] * (self.x.dim() - 2))

    def pieces(self, results: Sequence[Any], limit: int) -> Iterator[Piece]:
        x, count, axes = self.x, self.x[:, 0].numel(), [0, *range(2, self.x.dim())]
        cuts = [
            (n, slice(None), r) for n, r in blocks(len(x), x.shape[2], x[0, :, 0].numel(), limit)
        ]

        def summed(terms: Tensor) -> Tensor:
            return terms.sum(axes, keepdim=True)[0]

        def total(part: Callable[[Cut], Tensor]) -> Tensor:
            return torch.stack([part(at) for at in cuts]).sum(0)

        if not self.is_training:
            mean, inv_std = (
                self._channels("running_mean"),
                (self._channels("running_var") + self.eps).rsqrt(),
            )
        elif self.is_backward:
            # cuDNN's "variance" is the inverse deviation too.
            saved = "save_var" if "save_var" in self.named else "save_invstd"
            mean, inv_std = self._channels("save_mean"), self._channels(saved)
        else:
            mean = total(lambda at: summed(x[at].double())) / count
            inv_std = (
                total(lambda at: summed((x[at] - mean).square_())) / count + self.eps
            ).rsqrt()
        weight, offset = self._channels("weight", 1.0), mean.abs() * inv_std
        of_sums = 4 * noise_of_sums(x, count, tensor_cores=False) * (1 + offset)
        noise = 3 * roundoff(x.dtype) + of_sums

        def normal(at: Cut) -> Tensor:
            return (x[at] - mean).mul_(inv_std)

        if not self.is_backward:
            bias = self._channels("bias")
            # A large mean is rounded coarsely, and makes a variance of one pass cancel.
            shift = (
                weight.abs() * (of_sums + offset * roundoff(results[1].dtype)) + noise * bias.abs()
            )
            for at in cuts:
                scaled = normal(at).mul_(weight)
                error = scaled.abs().mul_(noise + of_sums * offset).add_(shift)
                yield Piece("output", _with_rows(results[0])[at], scaled.add_(bias), error)
            return

        dy = _with_rows(self.dy)

        def moments(at: Cut) -> Tensor:
            """The sums for the weight and for the bias, and then those of their terms' squares."""
            terms = [normal(at).mul_(dy[at]), dy[at].double()]
            return torch.stack([summed(it) for it in terms] + [summed(it.square()) for it in terms])

        sums, squares = total(moments).chunk(2)
        sizes = sums.abs() + squares.sqrt()
        for name, got, expected, size in zip(GRADIENTS[1:], results[1:], sums, sizes, strict=True):
            # One of PyTorch's kernels gives empty tensors for a norm with no weight.
            if got is not None and got.numel():
                yield Piece(name, got, expected.flatten(), (noise * size).flatten())
        share, factor = self.is_training / count, weight * inv_std
        for at in cuts if results[0] is not None else []:
            x_hat = normal(at)
            dx = (dy[at] - sums[1] * share - x_hat * (sums[0] * share)).mul_(factor)
            size = x_hat.abs_().mul_(sizes[0] * share).add_(sizes[1] * share).add_(dy[at].abs())
            yield Piece(
                GRADIENTS[0], _with_rows(results[0])[at], dx, size.mul_(noise * factor.abs())
            )

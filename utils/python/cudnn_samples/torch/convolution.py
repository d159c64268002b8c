"""A convolution in f64, as one matrix product for each tap of the filter."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import Graph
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

OPS = ["convolution", "_convolution", "convolution_backward"]


def _with_size(product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """The sums, and the sums of their terms' squares."""
    a, b = a.double(), b.double()
    return torch.stack([product(a, b), product(a.square(), b.square())])


class Convolution(Problem):
    """It has cuDNN's names: w turns x into y. A transposed convolution goes from y to x."""

    weight: Tensor
    # A forward call has only one of these.
    x: Tensor
    y: Tensor

    def __init__(self, named: dict[str, Any]) -> None:
        data, self.weight, self.bias = named["input"], named["weight"], named.get("bias")
        self.dy: Tensor = named.get("grad_output")
        self.is_backward, self.is_transposed = self.dy is not None, named["transposed"]
        self.inputs = [it for it in (data, self.weight, self.bias, self.dy) if it is not None]
        self.groups, axes = named["groups"], self.weight.dim() - 2
        self.stride, self.pad, self.dilation, extra = (
            (list(named[name]) * axes)[:axes]
            for name in ("stride", "padding", "dilation", "output_padding")
        )
        taps = zip(self.weight.shape[2:], self.dilation, strict=True)
        self.reach = [(size - 1) * dilation + 1 for size, dilation in taps]
        each = list(zip(data.shape[2:], self.stride, self.pad, self.reach, extra, strict=True))
        if self.is_transposed:
            self.x, self.y, self.y_shape = self.dy, data, list(data.shape)
            sizes = [(n - 1) * stride - 2 * pad + reach + e for n, stride, pad, reach, e in each]
            self.x_shape = [data.shape[0], self.weight.shape[1] * self.groups, *sizes]
        else:
            self.x, self.y, self.x_shape = data, self.dy, list(data.shape)
            sizes = [(n + 2 * pad - reach) // stride + 1 for n, stride, pad, reach, _ in each]
            self.y_shape = [data.shape[0], self.weight.shape[0], *sizes]
        self.layer = (data.shape, self.weight.shape, *self.stride, *self.pad, *self.dilation)
        # A traced model has this setting built in.
        self.allows_tf32 = named.get("allow_tf32", False)
        wanted = named.get("output_mask")
        self.results = list(itertools.compress(GRADIENTS, wanted)) if wanted else ["output"]

    def pass_of(self, result: str) -> str:
        if result in ("output", "input gradient"):
            return "fprop" if (result == "output") != self.is_transposed else "dgrad"
        return "wgrad" if result == "weight gradient" else "sum"

    def flags(self, result: str) -> str:
        return (
            f"--op {self.pass_of(result).replace('sum', 'wgrad')} --input {listed(self.x_shape)} "
            f"--filter {listed(self.weight.shape)} --pad {listed(self.pad)} "
            f"--stride {listed(self.stride)} --dilation {listed(self.dilation)} "
            f"--dtype {SHORT_NAMES.get(self.weight.dtype)} --layout {layout(*self.inputs[:2])}"
        )

    def graphs(self, result: str) -> list[Graph]:
        graph, name, w_shape = Graph(), self.pass_of(result), self.weight.shape
        if name == "sum":
            return []
        # A transposed convolution's output padding can make room for more of y than there is.
        axes = zip(self.x_shape[2:], self.pad, self.reach, self.stride, strict=True)
        y_shape = self.y_shape[:2] + [(n + 2 * pad - r) // s + 1 for n, pad, r, s in axes]
        first, second, *shape = {
            "fprop": [self.x_shape, w_shape],
            "dgrad": [y_shape, w_shape, self.x_shape],
            "wgrad": [self.x_shape, y_shape, w_shape],
        }[name]
        operands = [graph.tensor(dims, self.weight.dtype) for dims in (first, second)]
        add = getattr(graph, f"conv_{name}")
        graph.output(
            add(*operands, *shape, pad=self.pad, stride=self.stride, dilation=self.dilation)
        )
        return [graph]

    def pieces(self, results: Sequence[Any], limit: int) -> Iterator[Piece]:
        for result in self.results:
            got, name = (
                results[GRADIENTS.index(result) if self.is_backward else 0],
                self.pass_of(result),
            )
            passes = {"fprop": self._y, "dgrad": self._dx, "wgrad": self._dw, "sum": self._db}
            for part, (sums, squares) in passes[name](got, limit):
                if self.bias is not None:
                    bias = self.bias.double().view(-1, *[1] * len(self.pad))
                    sums, squares = sums + bias, squares + bias.square()
                size = squares.sqrt_()
                noise = self._noise(name) * (sums.abs() + size)
                yield Piece(result, part, sums, noise, range(2, part.dim()), size)

    def _noise(self, name: str) -> float:
        """The engine is not known, so this allows for each shortcut that one may take."""
        w, is_reduction = self.weight, name in ("wgrad", "sum")
        terms = math.prod(self.y_shape) // self.y_shape[1] if is_reduction else w[0].numel()
        roundings = 8.0 if w.is_cuda or name != "fprop" else 2.0
        if name == "wgrad":
            roundings = min(max(terms**0.5 / 4, roundings), 24)
        if w.itemsize > 2:
            roundings = 32768 if w.shape[2:] == (5, 5) else 1024
        return (
            roundings * roundoff(w.dtype)
            + noise_of_sums(w, terms)
            + _narrowing(w, self.allows_tf32)
        )

    def _blocks(self, shape: list[int], limit: int) -> Iterator[tuple[slice, slice]]:
        largest = max(math.prod(self.x_shape[1:]), math.prod(self.y_shape[1:]))
        return blocks(shape[0], shape[2], largest // shape[2], limit)

    def _taps(self, sizes: Sequence[int]) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
        """Each tap's place in w, and its samples of a padded x, for a y of these sizes."""
        for tap in itertools.product(*map(range, self.weight.shape[2:])):
            axes = zip(tap, self.dilation, self.stride, sizes, strict=True)
            yield (
                (..., *tap),
                (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes)),
            )

    def _window(self, entries: slice, rows: slice) -> Tensor:
        """The part of x, padded, that these rows of y read."""
        start = rows.start * self.stride[0] - self.pad[0]
        sizes = [rows.stop - rows.start, *self.y_shape[3:]]
        return _cut(self.x[entries], [start, *(-pad for pad in self.pad[1:])], self._span(sizes))

    def _span(self, sizes: Sequence[int]) -> list[int]:
        return [(n - 1) * s + r for n, s, r in zip(sizes, self.stride, self.reach, strict=True)]

    def _grouped(self, tensor: Tensor) -> Tensor:
        """(N, C, …) as a matrix for each group, with a row for each channel."""
        return tensor.transpose(0, 1).reshape(self.groups, tensor.shape[1] // self.groups, -1)

    def _y(self, got: Tensor, limit: int) -> Iterator[tuple[Tensor, Tensor]]:
        for entries, rows in self._blocks(self.y_shape, limit):
            part = got[entries, :, rows]

            def product(x: Tensor, w: Tensor, part: Tensor = part) -> Tensor:
                w = w.unflatten(0, (self.groups, -1))
                y = x.new_zeros(*w.shape[:2], part[:, 0].numel())
                for tap, samples in self._taps(part.shape[2:]):
                    y.baddbmm_(w[tap], self._grouped(x[samples]))
                return y.view(part.transpose(0, 1).shape).transpose(0, 1)

            yield part, _with_size(product, self._window(entries, rows), self.weight)

    def _dx(self, got: Tensor, limit: int) -> Iterator[tuple[Tensor, Tensor]]:
        def product(y: Tensor, w: Tensor) -> Tensor:
            w, matrix = w.unflatten(0, (self.groups, -1)), self._grouped(y)
            x = y.new_zeros(self.x_shape[1], len(y), *self._span(y.shape[2:]))
            for tap, samples in self._taps(y.shape[2:]):
                x[samples].add_((w[tap].mT @ matrix).view(len(x), len(y), *y.shape[2:]))
            return x.transpose(0, 1)

        stride, last_row = self.stride[0], self.y_shape[2] - 1
        for entries, rows in self._blocks(self.x_shape, limit):
            part, start = got[entries, :, rows], rows.start + self.pad[0]
            first = min(max((start - self.reach[0]) // stride, 0), last_row)
            y = self.y[entries, :, first : (rows.stop - 1 + self.pad[0]) // stride + 1]
            padded = _with_size(product, y, self.weight)
            yield part, _cut(padded, [start - first * stride, *self.pad[1:]], part.shape[2:])

    def _dw(self, got: Tensor, limit: int) -> Iterator[tuple[Tensor, Tensor]]:
        def product(x: Tensor, y: Tensor) -> Tensor:
            matrix, taps = self._grouped(y), self._taps(y.shape[2:])
            sums = [_long_product(matrix, self._grouped(x[samples])) for _, samples in taps]
            return torch.stack(sums, -1).view(got.shape)

        def with_mixing(x: Tensor, y: Tensor) -> Tensor:
            """A transform multiplies samples that no tap pairs, and its rounding stays behind."""
            sums, squares = _with_size(product, x, y)
            of_x, of_y = (self._grouped(it).double().square() for it in (x, y))
            unpaired = of_y.sum(-1)[:, :, None] * of_x.mean(-1)[:, None]
            return torch.stack([sums, squares.maximum(unpaired.view(*got.shape[:2], *ones))])

        parts, ones = self._blocks(self.y_shape, limit), [1] * len(self.pad)
        yield got, sum(with_mixing(self._window(n, r), self.y[n, :, r]) for n, r in parts)

    def _db(self, got: Tensor, limit: int) -> Iterator[tuple[Tensor, Tensor]]:
        axes = [0, *range(2, self.dy.dim())]
        parts = (self.dy[n, :, r].double() for n, r in self._blocks(self.dy.shape, limit))
        yield got, sum(torch.stack([dy.sum(axes), dy.square().sum(axes)]) for dy in parts)


def _long_product(a: Tensor, b: Tensor) -> Tensor:
    """a·bᵀ for each group. A batched product would leave each long sum to one thread."""
    return (a * b).sum(-1, keepdim=True) if b.shape[1] == 1 else a @ b.mT


def _cut(tensor: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """A box of the last axes, with zeros where it leaves the tensor."""
    box = tensor.new_zeros(*tensor.shape[: -len(sizes)], *sizes)
    target = box
    for axis, start, size in zip(range(-len(sizes), 0), starts, sizes, strict=True):
        first, last = max(start, 0), min(start + size, tensor.shape[axis])
        if first >= last:
            return box
        tensor = tensor.narrow(axis, first, last - first)
        target = target.narrow(axis, first - start, last - first)
    target.copy_(tensor)
    return box


def _narrowing(like: Tensor, allows_tf32: bool) -> float:
    """What is lost where PyTorch lets f32 operands be rounded."""
    backend = torch.backends.cudnn if like.is_cuda else torch.backends.mkldnn
    settings = [getattr(getattr(backend, "conv", None), "fp32_precision", "tf32")]
    if like.is_cuda and (allows_tf32 or torch.backends.cuda.matmul.fp32_precision == "tf32"):
        settings.append("tf32")
    losses = {"tf32": 1.5e-3, "bf16": 1.2e-2}
    return max(losses.get(it, 0) for it in settings) if like.dtype == torch.float32 else 0

"""What the audit and `protect` ask of each kind of call."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._native import Graph

# Those of a layer with weights, in the order that PyTorch returns them.
GRADIENTS = ["input gradient", "weight gradient", "bias gradient"]
SHORT_NAMES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
}


class Uncheckable(Exception):
    """A call has no reference, for the reason given."""


class Inconclusive(Uncheckable):
    """These values prove nothing, and a later call's may."""


@dataclass
class Piece:
    """A slice of one result, beside its reference."""

    result: str
    got: Tensor
    expected: Tensor
    # The error that rounding could give each element. docs/pytorch.md derives it.
    noise: Tensor
    # The axes along which an algorithm may move the noise from one element to another.
    spread: Sequence[int] = ()
    # The size that each sum would have if its terms did not cancel.
    terms: Tensor | float = 0.0


class Problem(ABC):
    # The tensors that it reads.
    inputs: list[Tensor]
    # What a backward call has in common with its forward call.
    layer: Hashable
    weight: Tensor | None = None
    is_backward: bool
    # The names of the tensors that it gives.
    results: list[str]

    @abstractmethod
    def pieces(self, results: Sequence[Any], limit: int) -> Iterator[Piece]:
        """Recomputes the call in f64, in slices of about `limit` elements."""

    @abstractmethod
    def flags(self, result: str) -> str:
        """The same problem for `cudnn_stress`."""

    def graphs(self, result: str) -> list[Graph]:
        """What cuDNN would be asked, where that could meet a known defect."""
        return []

    def defects(self, results: Sequence[str]) -> list[str]:
        """The known defects whose conditions it meets, with this PyTorch's cuDNN."""
        version = cudnn_version()
        if not version or self.inputs[0].dtype not in SHORT_NAMES or not self.inputs[0].numel():
            return []
        graphs = (graph for result in results for graph in self.graphs(result))
        return list(dict.fromkeys(id for graph in graphs for id in graph.defects(version)))


def cudnn_version() -> int:
    """PyTorch's public call would start CUDA, before a script has chosen its GPUs or forked."""
    return torch._C._cudnn.getVersionInt() if torch.backends.cudnn.is_available() else 0


def roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def noise_of_sums(like: Tensor, terms: int, tensor_cores: bool = True) -> float:
    """That of adding so many terms in f32, or in f64 for f64."""
    unit = roundoff(torch.promote_types(like.dtype, torch.float32))
    # Tensor cores truncate, and a CPU adds in one long row, so their errors may all point one way.
    drift = unit * terms * (tensor_cores / 16 if like.is_cuda else 1 / 4)
    return unit * (8 + 2 * terms**0.5) + min(drift, 1 / 64)


def blocks(outer: int, inner: int, each: int, limit: int) -> Iterator[tuple[slice, slice]]:
    """Cuts two axes into blocks of about `limit`, where one place on both counts `each`."""
    rows = max(1, limit // max(each, 1))
    entries = max(1, rows // inner)
    for entry in range(0, outer, entries):
        for row in range(0, inner, rows):
            yield slice(entry, entry + entries), slice(row, min(row + rows, inner))


def listed(sizes: Sequence[int]) -> str:
    return ",".join(map(str, sizes))


def layout(*tensors: Tensor) -> str:
    is_last = any(tensor.stride(1) == 1 and not tensor.is_contiguous() for tensor in tensors)
    return "nhwc" if is_last else "nchw"

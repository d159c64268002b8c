"""Comparing a call's results with their references."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .problem import Piece, Problem, Uncheckable

# One element may be off by this many times its noise. A whole result may be off by its noise.
ELEMENT_FACTOR = 4


class Inconclusive(Uncheckable):
    """These values prove nothing, and a later call's may."""


@dataclass
class Finding:
    result: str
    rel_error: float
    # The error over its bound. Past 1 the result is wrong.
    excess: float


def _slice_limit(device: torch.device) -> int:
    """A check holds some twenty slices in f64 at once."""
    if device.type != "cuda":
        return 1 << 21
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return min(max((torch.cuda.mem_get_info(device)[0] + cached) // 512, 1 << 16), 1 << 25)


def _measure(piece: Piece) -> Tensor:
    """The squared sizes of the error, the reference and the noise, and the worst excess."""
    limits = torch.finfo(piece.got.dtype)
    noise = piece.noise + limits.tiny * limits.eps * 8
    widest = noise.amax(list(piece.spread), keepdim=True) if piece.spread else noise
    # What could overflow is not compared, since a loss scaler brings that about on purpose.
    # A partial sum may be a few times as large as the whole.
    is_compared = 4 * (piece.expected.abs() + piece.terms) + ELEMENT_FACTOR * noise < limits.max
    error = (piece.got - piece.expected).abs_()
    parts = [part.where(is_compared, 0) for part in (error, piece.expected, noise)]
    worst = (parts[0] / widest).max() / ELEMENT_FACTOR
    return torch.stack([*(torch.linalg.vector_norm(part).square() for part in parts), worst])


def _is_finite(tensor: Tensor) -> bool:
    return bool(torch.stack([tensor.amax(), tensor.amin()]).isfinite().all())


def judge(problem: Problem, results: Sequence[Any]) -> Finding:
    """The result that is furthest from its bound."""
    if not all(tensor.numel() for tensor in problem.inputs):
        raise Uncheckable("it has no elements")
    if not all(tensor.is_floating_point() and tensor.itemsize > 1 for tensor in problem.inputs):
        raise Uncheckable(f"there is no reference for {problem.inputs[0].dtype}")
    if not all(map(_is_finite, problem.inputs)):
        raise Inconclusive("its inputs already held a NaN or an infinity")
    measures: dict[str, list[Tensor]] = {}
    for piece in problem.pieces(results, _slice_limit(problem.inputs[0].device)):
        measures.setdefault(piece.result, []).append(_measure(piece))
    findings, is_telling = [], False
    for result, rows in measures.items():
        table = torch.stack(rows).cpu()
        error, size, noise, _ = table.sum(0).sqrt().tolist()
        if not math.isfinite(error):
            return Finding(result, math.inf, math.inf)
        excess = max(error / noise if noise else 0, table[:, 3].max().item())
        findings.append(Finding(result, error / max(size, noise) if noise else 0, excess))
        is_telling |= size > noise
    worst = max(findings, key=lambda finding: finding.excess, default=None)
    if worst is None or (worst.excess <= 1 and not is_telling):
        raise Inconclusive("its results were zero, or out of their type's range")
    return worst

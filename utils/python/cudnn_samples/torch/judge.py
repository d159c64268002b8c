"""Comparing a call's results with their references."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .problem import Inconclusive, Piece, Problem, Uncheckable

# One element may be off by this many times its noise. A whole result may be off by its noise.
ELEMENT_FACTOR = 4
# A call passes only if this much of each result was compared.
LEAST_SHARE = 0.25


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
    """The squared sizes of the error, the reference and the noise; then the share of elements
    that are compared, the number whose terms are not zero, and the worst one's excess."""
    limits = torch.finfo(piece.got.dtype)
    underflow = limits.tiny * limits.eps * 8
    noise = piece.noise + underflow
    widest = noise.amax(list(piece.spread), keepdim=True) if piece.spread else noise
    # What could overflow is not compared, since a loss scaler brings that about on purpose.
    # A partial sum may be a few times as large as the whole.
    is_compared = 4 * (piece.expected.abs() + piece.terms) + ELEMENT_FACTOR * noise < limits.max
    error = (piece.got - piece.expected).abs_()
    parts = [part.where(is_compared, 0) for part in (error, piece.expected, noise)]
    worst = (parts[0] / widest).max() / ELEMENT_FACTOR
    counts = [is_compared.double().mean(), (parts[2] > 1.1 * underflow).sum()]
    return torch.stack(
        [*(torch.linalg.vector_norm(part).square() for part in parts), *counts, worst]
    )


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
    findings, doubt = [], None if measures else "it has no results"
    for result, rows in measures.items():
        table = torch.stack(rows).cpu()
        error, size, noise = table[:, :3].sum(0).sqrt().tolist()
        if not math.isfinite(error):
            return Finding(result, math.inf, math.inf)
        excess = max(error / noise if noise else 0, table[:, 5].max().item())
        findings.append(Finding(result, error / max(size, noise) if noise else 0, excess))
        if table[:, 3].mean() < LEAST_SHARE:
            doubt = f"most of its {result} could overflow, or is not defined"
        elif not table[:, 4].any():
            doubt = f"its {result} had only zeros to add"
    if doubt and all(finding.excess <= 1 for finding in findings):
        raise Inconclusive(doubt)
    return max(findings, key=lambda finding: finding.excess)

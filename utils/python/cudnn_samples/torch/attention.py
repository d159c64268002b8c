"""Attention in f64, a few rows of scores at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import Graph
from .problem import (
    SHORT_NAMES,
    Inconclusive,
    Piece,
    Problem,
    Uncheckable,
    blocks,
    noise_of_sums,
    roundoff,
)

KERNELS = ["cudnn_attention", "flash_attention", "efficient_attention", "flash_attention_for_cpu"]
OPS = [f"_scaled_dot_product_{name}{end}" for name in KERNELS for end in ("", "_backward")]
# Past this relative noise a row's scores have drowned, as under a mask of the type's least number.
DROWNED = 0.25
GRADIENTS = ["query gradient", "key gradient", "value gradient"]


def _size(a: Tensor, b: Tensor) -> Tensor:
    """For each sum of a·b, the sum of its terms' squares."""
    return a.square() @ b.square()


class Attention(Problem):
    def __init__(self, named: dict[str, Any], op: str = "") -> None:
        self.q, self.k, self.v = named["query"], named["key"], named["value"]
        self.d_o: Tensor = named.get("grad_out", named.get("grad_out_"))
        self.o: Tensor = named.get("out")
        self.bias = named.get("attn_bias", named.get("attn_mask"))
        self.dropout, self.is_causal = named["dropout_p"], named["is_causal"]
        self.scale = self.q.shape[-1] ** -0.5 if named["scale"] is None else named["scale"]
        self.is_backward = self.d_o is not None
        self.results = GRADIENTS if self.is_backward else ["output"]
        self.inputs = [it for it in (self.q, self.k, self.v, self.d_o, self.o) if it is not None]
        self.layer = (self.q.shape, self.k.shape, self.v.shape, self.is_causal)
        # Only the GPU's flash kernel puts a causal mask's corner at the last key.
        is_at_end = "flash" in op and self.q.is_cuda
        self.diagonal = self.k.shape[2] - self.q.shape[2] if is_at_end else 0

    def flags(self, result: str) -> str:
        (batch, heads, queries, size), (_, kv_heads, keys, value_size) = self.q.shape, self.v.shape
        return (
            f"--family attention --op {'forward' if result == 'output' else 'backward'} "
            f"--batch {batch} --heads {heads} --kv-heads {kv_heads} --seq-len {queries} "
            f"--kv-len {keys} --head-dim {size} --value-dim {value_size} "
            f"--dtype {SHORT_NAMES.get(self.q.dtype)}"
            + " --mask causal" * self.is_causal
            + " --bias --fixed-bias" * (self.bias is not None)
            + f" --dropout {self.dropout}" * (self.dropout > 0)
        )

    def graphs(self, result: str) -> list[Graph]:
        graph, q = Graph(), self.q
        if q.itemsize != 2 or any(it.stride(-1) != 1 or it.shape[-1] % 8 for it in self.inputs[:3]):
            return []
        qkv = [
            graph.tensor(it.shape, it.dtype, strides=[stride or 8 for stride in it.stride()])
            for it in self.inputs[:3]
        ]
        options: dict[str, Any] = {"mask": "causal" if self.is_causal else "none"}
        if self.dropout > 0:
            options["dropout"] = (self.dropout, *(graph.tensor([1] * 4, "i64") for _ in range(2)))
        if result == "output":
            graph.output(graph.attention(*qkv, **options))
            return [graph]
        o, d_o = (graph.tensor([*q.shape[:3], self.v.shape[3]], q.dtype) for _ in range(2))
        saved = [o, graph.tensor([*q.shape[:3], 1], "f32"), d_o]
        for gradient in graph.attention_backward(*qkv, *saved, **options)[:3]:
            graph.output(gradient)
        return [graph]

    def pieces(self, results: Sequence[Any], limit: int) -> Iterator[Piece]:
        if self.dropout > 0:
            # Whichever weights were dropped, finite inputs give no NaN.
            for result, got in zip(self.results, results, strict=False):
                if got.amax().isnan() and got.dtype != torch.float16:
                    zero = got.new_zeros(1, dtype=torch.float64)
                    yield Piece(result, got.amax().view(1), zero, zero)
                    return
            raise Uncheckable("its dropout is random")
        (batch, heads, queries, size), (_, kv_heads, keys, _) = self.q.shape, self.k.shape
        sharing = heads // kv_heads
        each = sharing * max(queries, size) * max(keys, size)
        for entries, own in blocks(batch, kv_heads, each, limit):
            theirs = slice(own.start * sharing, own.stop * sharing)
            step = max(1, limit // (sharing * max(keys, size)))
            rows = [(entries, theirs, slice(at, at + step)) for at in range(0, queries, step)]
            k, v = (it[entries, own].double().unsqueeze(2) for it in (self.k, self.v))
            if self.is_backward:
                yield from self._backward(results, rows, (entries, own), k, v)
            else:
                yield from (self._forward(results[0], at, k, v) for at in rows)

    def _weights(self, at: tuple[slice, ...], k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q as (B, KV heads, sharing, rows, D), the softmax, and each row's relative noise."""
        q = self.q[at].double().unflatten(1, (k.shape[1], -1))
        scores = q @ k.mT * self.scale
        if self.bias is not None:
            scores += self.bias.expand(*self.q.shape[:3], k.shape[3])[at].unflatten(1, q.shape[1:3])
        if self.is_causal:
            hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
            scores.masked_fill_(hidden.triu(at[2].start + self.diagonal + 1), -math.inf)
        # An error in a score becomes a relative error in its weight.
        terms = q.norm(dim=-1, keepdim=True) * k.norm(dim=-1, keepdim=True).amax(-2, keepdim=True)
        size = terms * abs(self.scale) + scores.amax(-1, keepdim=True).abs().clamp(max=1e30)
        noise = 3 * roundoff(self.q.dtype) + noise_of_sums(self.q, max(k.shape[3], self.q.shape[2]))
        # A GPU's f32 kernel multiplies in three steps of TF32.
        noise += 1024 * roundoff(self.q.dtype) * (self.q.itemsize > 2)
        return q, scores.softmax(-1).nan_to_num_(0), noise + size * noise_of_sums(self.q, 0)

    def _forward(self, got: Tensor, at: tuple[slice, ...], k: Tensor, v: Tensor) -> Piece:
        _, p, noise = self._weights(at, k)
        # Such a row, or one that sees no key, has no one right value.
        o, is_lost = p @ v, (noise > DROWNED) | (p.amax(-1, keepdim=True) == 0)
        noise = noise * (o.abs() + _size(p + torch.finfo(got.dtype).tiny, v).sqrt())
        noise.masked_fill_(is_lost, math.inf)
        return Piece("output", got[at], o.flatten(1, 2), noise.flatten(1, 2), [3])

    def _backward(
        self,
        results: Sequence[Any],
        rows: list[tuple[slice, slice, slice]],
        own: tuple[slice, slice],
        k: Tensor,
        v: Tensor,
    ) -> Iterator[Piece]:
        limits, totals = torch.finfo(self.q.dtype), [0, 0, 0, 0]
        least = noise_of_sums(self.q, 0) + 3 * roundoff(self.q.dtype)
        for at in rows:
            q, p, noise = self._weights(at, k)
            d_o, o = (it[at].double().view(*q.shape[:-1], -1) for it in (self.d_o, self.o))
            if ((noise > DROWNED) & (p.amax(-1, keepdim=True) > 0) & (d_o != 0)).any():
                raise Inconclusive("a row that is masked whole has a gradient")
            dp, dot = d_o @ v.mT, (d_o * o).sum(-1, keepdim=True)
            ds = p * (dp - dot) * self.scale
            # The kernel rounds both p and ds, and the difference in ds may cancel.
            p_noise = p * noise + limits.tiny * limits.eps
            terms = d_o.norm(dim=-1, keepdim=True) * v.norm(dim=-1, keepdim=True).mT
            ds_noise = p_noise * (dp - dot).abs() + p * terms * noise_of_sums(self.q, v.shape[-1])
            ds_noise = ds_noise * abs(self.scale) + limits.tiny * limits.eps
            if ds.abs().max() > limits.max * min(abs(self.scale), 1) / 2:
                ds_noise += math.inf
            dq = ds @ k
            dq_noise = dq.abs() * noise + _size(ds_noise, k).sqrt()
            yield Piece(GRADIENTS[0], results[0][at], dq.flatten(1, 2), dq_noise.flatten(1, 2), [3])
            parts = [ds.mT @ q, _size(ds_noise.mT, q), p.mT @ d_o, _size(p_noise.mT, d_o)]
            totals = [total + part.sum(2) for total, part in zip(totals, parts, strict=True)]
        # Some kernels round the sums for k and v after each block of rows.
        least *= max(1, self.q.shape[2] / 256) ** 0.5
        for index, (sums, squares) in ((1, totals[:2]), (2, totals[2:])):
            noise = least * abs(sums) + squares**0.5
            yield Piece(GRADIENTS[index], results[index][own], sums, noise, [3])

"""Matmul, norms, pooling and attention in PyTorch, for crosscheck.py and bench_pytorch.py."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Json = dict[str, Any]
Tensors = dict[str, Tensor]


def with_gradients(
    name: str, run: Callable[[], Tensor], data: Tensors, inputs: list[str]
) -> Tensors:
    """The output `name`, and the gradients of those inputs that the dump has."""
    wanted = [each for each in inputs if f"d{each}" in data]
    for each in wanted:
        data[each].requires_grad_()
    output = run()
    sources = [data[each] for each in wanted]
    found = torch.autograd.grad(output, sources, data[f"d{name}"]) if wanted else ()
    return {name: output} | {f"d{each}": value for each, value in zip(wanted, found, strict=True)}


def matmul(problem: Json, data: Tensors) -> Tensors:
    scale = 0.375 * 0.25 if problem["dtype"] == "f8" and not problem.get("block") else 1.0
    for name, axis in (("a", 2), ("b", 1), ("b_up", 1)):
        if f"{name}_scales" in data:
            scales = data[f"{name}_scales"].repeat_interleave(problem["block"], axis)
            data[name] = data[name] * scales
    c = scale * data["a"] @ data["b"] + data.get("bias", 0.0)
    if problem["epilogue"] == "swiglu":
        return {"c": functional.silu(c) * (scale * data["a"] @ data["b_up"])}
    return {"c": functional.gelu(c) if problem["epilogue"] == "bias-gelu" else c}


def moe(_: Json, data: Tensors) -> Tensors:
    shares = data["a"][0].tensor_split(data["starts"].flatten().long()[1:])
    return {"c": torch.cat([rows @ b for rows, b in zip(shares, data["b"], strict=True)])[None]}


def rope(problem: Json, data: Tensors) -> Tensors:
    pairs, positions = (
        torch.arange(n).double() for n in (problem["head_dim"] // 2, problem["seq_len"])
    )
    angles = positions[:, None] * 10_000 ** (-pairs / len(pairs))
    turned = torch.complex(*data["x"].chunk(2, 3)) * torch.polar(torch.ones_like(angles), angles)
    return {"y": torch.cat([turned.real, turned.imag], 3)}


def norm(problem: Json, data: Tensors) -> Tensors:
    x, scale, bias, eps = data["x"], data["scale"], data.get("bias"), problem["eps"]
    mean, variance = (data.get(name, x).clone() for name in ("running_mean", "running_var"))
    training = not problem["inference"]
    formulas: dict[str, Callable[[], Tensor]] = {
        "layer": lambda: functional.layer_norm(x, x.shape[-1:], scale, bias, eps),
        "adaptive": lambda: functional.layer_norm(x, x.shape[-1:], eps=eps) * scale + data["bias"],
        "rms": lambda: functional.rms_norm(x, x.shape[-1:], scale, eps),
        "batch": lambda: functional.batch_norm(x, mean, variance, scale, bias, training, 0.1, eps),
        "instance": lambda: functional.instance_norm(x, weight=scale, bias=bias, eps=eps),
    }
    results = with_gradients("y", formulas[problem["kind"]], data, ["x", "scale", "bias"])
    moved = {"running_mean_next": mean, "running_var_next": variance}
    return results | {name: value for name, value in moved.items() if name in data}


def pooling(problem: Json, data: Tensors) -> Tensors:
    pool = getattr(functional, f"{problem['kind']}_pool{len(problem['window'])}d")
    geometry = [problem["window"], problem["stride"], problem["pad"]]
    return with_gradients("y", lambda: pool(data["x"], *geometry), data, ["x"])


def attend(problem: Json, data: Tensors) -> Tensor:
    q = data["q"]
    k, v = (data[name].repeat_interleave(q.shape[1] // data[name].shape[1], 1) for name in "kv")
    row, column = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    scores = q @ k.mT / q.shape[3] ** 0.5
    if cap := problem.get("softcap"):
        scores = cap * (scores / cap).tanh()
    scores = scores + data.get("bias", 0.0) + data.get("slopes", 0.0) * (column - row)

    lengths = torch.tensor(problem.get("lengths") or [1 << 30])[:, None, None, None]
    queries, keys = lengths.clamp(max=q.shape[2]), lengths.clamp(max=k.shape[2])
    own = row + keys - queries if problem.get("mask") == "bottom-right" else row
    seen = (row < queries) & (column < keys)
    if problem.get("mask", "none") != "none":
        seen = seen & (column <= own) & (column > own - (problem["window"] or 1 << 30))
    scores = scores.masked_fill(~seen, -1e300)
    if "sinks" in data:
        scores = torch.cat([scores, data["sinks"].view(1, -1, 1, 1).expand_as(scores[..., :1])], 3)
    weights = scores.softmax(3)[..., : k.shape[2]] * seen
    return weights * data.get("kept", 1.0) / (1 - problem.get("dropout", 0.0)) @ v


def block(problem: Json, data: Tensors) -> Tensor:
    """The block as a model would write it, in the tensors' own type."""
    size, shape = problem["head_dim"], (problem["batch"], problem["seq_len"], -1)

    def heads(x: Tensor) -> Tensor:
        return x.view(*shape, size).transpose(1, 2)

    def rope(x: Tensor) -> Tensor:
        turned = torch.cat([-x[..., size // 2 :], x[..., : size // 2]], 3)
        return x * heads(data["cos"]) + turned * heads(data["sin"])

    def normed(x: Tensor, scale: str) -> Tensor:
        return functional.rms_norm(x, x.shape[1:], data[scale], 1e-5)

    x = normed(data["x"], "scale_1")
    q, k, v = (heads(functional.linear(x, data[f"w_{name}"])) for name in "qkv")
    o = functional.scaled_dot_product_attention(
        rope(q), rope(k), v, is_causal=True, enable_gqa=True
    )
    h = data["x"] + functional.linear(o.transpose(1, 2).reshape(x.shape), data["w_o"])
    x = normed(h, "scale_2")
    gate, up = (functional.linear(x, data[name]) for name in ("w_gate", "w_up"))
    return h + functional.linear(functional.silu(gate) * up, data["w_down"])


def attention(problem: Json, data: Tensors) -> Tensors:
    if "w_down" in data:
        return {"y": block(problem, data)}
    if "page_size" in problem:
        table = data["page_table"].flatten(1).long()
        data |= {name: data[f"{name}_pages"][table].transpose(1, 2).flatten(2, 3) for name in "kv"}
    # In FP8 the formula works on the real values, and its results are stored times their scales.
    real = {name: value * data.get(f"descale_{name}", 1.0) for name, value in data.items()}
    inputs = ["q", "k", "v", "bias", "sinks"]
    results = with_gradients("o", lambda: attend(problem, real), real, inputs)
    peaks = {f"amax_{name}": value.abs().max() for name, value in results.items()}
    stored = {name: value * data.get(f"scale_{name}", 1.0) for name, value in results.items()}
    return stored | {name: peak for name, peak in peaks.items() if name in data}


FAMILIES = {
    "matmul": matmul,
    "norm": norm,
    "pooling": pooling,
    "attention": attention,
    "moe": moe,
    "rope": rope,
}

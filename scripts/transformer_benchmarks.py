"""The transformer rows of bench_pytorch.py: each lesson's command, and the same work in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
import transformer_formulas
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Json = dict[str, Any]
Work = Callable[[], object]
# What was timed, our µs, and the work that it is compared with.
Row = tuple[str, float, Work]

BLOCK = "--batch 2 --seq-len 4096 --heads 32 --kv-heads 8 --head-dim 128"
COMMANDS = [
    f"run_attention_backward {BLOCK} --mask causal",
    "run_attention_backward --batch 16 --heads 16 --seq-len 1024 --head-dim 64",
    "run_attention_backward --batch 1 --heads 16 --seq-len 16384 --head-dim 128",
    "run_matmul --m 8192 --n 8192 --k 8192 --transpose b",
    "run_matmul --m 8192 --n 14336 --k 4096 --transpose b --epilogue bias-gelu",
    "run_matmul --m 32 --n 4096 --k 4096 --transpose b",
    "run_norm --kind layer --input 16384,4096",
    "run_norm --kind rms --input 16384,4096",
    f"run_transformer_block {BLOCK} --plans 6",
]


def normal(*sizes: int) -> Tensor:
    return torch.randn(sizes, device="cuda", dtype=torch.bfloat16)


def attention(problem: Json, report: Json) -> list[Row]:
    q, k, v, do = (
        normal(problem["batch"], problem["seq_len"], problem[heads], problem["head_dim"]).transpose(
            1, 2
        )
        for heads in ("heads", "kv_heads", "kv_heads", "heads")
    )
    causal = problem["mask"] == "causal"

    def forward() -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, enable_gqa=True
            )

    # Autograd's thread cannot be captured, so its backward kernel is called directly.
    o, statistics, *rest = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal)
    saved = [o, statistics, *rest[:4], 0.0, causal, *rest[4:6]]

    def backward() -> object:
        return torch.ops.aten._scaled_dot_product_flash_attention_backward(do, q, k, v, *saved)

    ours = [plan["time_us"] for plan in report["plans"] if plan["outcome"] == "passed"]
    return [("forward, flash", ours[0], forward), ("backward, flash", ours[1], backward)]


def matmul(problem: Json, report: Json) -> list[Row]:
    m, n, k = (problem[size] for size in "mnk")
    a, b, bias = normal(m, k), normal(n, k) / k**0.5, normal(n)
    if problem["epilogue"] == "none":
        return [("PyTorch", report["time_us"], lambda: functional.linear(a, b))]
    return [("PyTorch", report["time_us"], lambda: functional.gelu(functional.linear(a, b, bias)))]


def norm(problem: Json, report: Json) -> list[Row]:
    rows, columns = problem["input"]

    # Forward moves two tensors, as one copy does. Backward moves three.
    def row(name: str, share: float) -> Row:
        source, target = (normal(int(rows * share), columns) for _ in range(2))
        return (f"{name}, a copy", report["details"][name]["time_us"], lambda: target.copy_(source))

    return [row("forward", 1.0), row("backward", 1.5)]


def block(problem: Json, report: Json) -> list[Row]:
    tokens, size = problem["batch"] * problem["seq_len"], problem["head_dim"]
    width, narrow = problem["heads"] * size, problem["kv_heads"] * size
    wide = -(-(width * 8 // 3) // 256) * 256
    outputs = {"q": width, "k": narrow, "v": narrow, "o": width, "up": wide, "gate": wide}
    data = {f"w_{name}": normal(count, width) / width**0.5 for name, count in outputs.items()}
    data |= {"w_down": normal(width, wide) / wide**0.5, "x": normal(tokens, width)}
    data |= {"scale_1": normal(width), "scale_2": normal(width)}
    data |= {"cos": normal(tokens, size).cos(), "sin": normal(tokens, size).sin()}
    return [("PyTorch eager", report["time_us"], lambda: transformer_formulas.block(problem, data))]


PEERS = {
    "run_attention_backward": attention,
    "run_matmul": matmul,
    "run_norm": norm,
    "run_transformer_block": block,
}

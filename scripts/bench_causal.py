#!/usr/bin/env python3
"""Time our causal conv1d beside cuDNN's calls, torch.compile and flash-linear-attention's kernel.

    scripts/bench_causal.py --bin-dir target/release --causal-lib libcudnn_ext.so.9

`run_causal_conv1d --bench` checks and times ours and cuDNN's, and gets any flags not listed here.
The two others are timed as in bench_pytorch.py, at width 4 in bf16. Their backward pass is the
time of both passes less that of the forward one. Last comes a training step of a small LFM2.
It needs PyTorch, transformers, fla-core and this project's wheel.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers
from bench_pytorch import median_micros, pytorch_cudnn_folder
from cudnn_samples.torch import use_causal_conv1d
from fla.modules.causal_conv1d import causal_conv1d
from torch import Tensor
from torch.nn import functional

Json = dict[str, Any]
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]
WIDTH = 4


def plain(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    """For an x of (B, L, D). The compiler fuses this sum, and would leave a conv1d to cuDNN."""
    padded, length = functional.pad(x, (0, 0, WIDTH - 1, 0)), x.shape[1]
    return functional.silu(sum((padded[:, j : j + length] * w[:, j] for j in range(WIDTH)), b))


def in_triton(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return causal_conv1d(x, w, b, activation="silu")[0]


def time_peer(layer: Layer, shape: list[int]) -> list[float]:
    batch, dim, length = shape
    x, dy, w, b = (
        torch.randn(sizes, device="cuda", dtype=torch.bfloat16)
        for sizes in [(batch, length, dim), (batch, length, dim), (dim, WIDTH), (dim,)]
    )

    def inputs() -> list[Tensor]:
        return [tensor.detach().requires_grad_() for tensor in (x, w, b)]

    def both() -> object:
        leaves = inputs()
        return torch.autograd.grad(layer(*leaves), leaves, dy)

    forward = median_micros(lambda: layer(*inputs()))
    return [forward, median_micros(both) - forward]


def pair(times: list[float], digits: int = 0) -> str:
    return " / ".join(f"{time:,.{digits}f}" for time in times)


def print_table(rows: list[Json]) -> None:
    print("| B×D×L | width | layout | ours | over the floor | cuDNN | `torch.compile` | FLA |")
    print("| --- | ---: | --- | ---: | ---: | ---: | ---: | ---: |")
    cases = groupby(rows, lambda row: (row["shape"], row["dtype"], row["width"], row["layout"]))
    for (shape, dtype, width, layout), group in cases:
        passes = list(group)
        ours, cudnn = ([it for it in passes if it["provider"] == by] for by in ("native", "cudnn"))
        has_peers = (dtype, width, layout) == ("bf16", WIDTH, "nwh") and shape[2] >= 4096
        peers = [torch.compile(plain, dynamic=False), in_triton]
        cells = [
            "×".join(map(str, shape)) + ("" if dtype == "bf16" else f" {dtype}"),
            str(width),
            layout.upper(),
            pair([it["time_us"] for it in ours]),
            pair([it["time_us"] / it["floor_us"] for it in ours], 2),
            pair([it["time_us"] for it in cudnn]),
            *(pair(time_peer(peer, shape)) if has_peers else "" for peer in peers),
        ]
        print("|", " | ".join(cells), "|", flush=True)


def lfm2_step_millis() -> list[float]:
    """Without our kernels, and with them."""
    config = transformers.Lfm2Config(
        vocab_size=8192,
        hidden_size=1024,
        intermediate_size=4096,
        num_hidden_layers=8,
        num_attention_heads=16,
        num_key_value_heads=8,
        layer_types=["conv", "conv", "conv", "full_attention"] * 2,
    )
    with torch.device("cuda"):
        model = transformers.Lfm2ForCausalLM(config).bfloat16()
        tokens = torch.randint(config.vocab_size, (8, 4096))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        optimizer.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop))

    def median() -> float:
        return sorted(step() for _ in range(11))[5]

    before = median()
    use_causal_conv1d()
    return [before, median()]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    root = Path(__file__).resolve().parent.parent
    parser.add_argument("--bin-dir", type=Path, default=root / "target/release")
    args, passed_on = parser.parse_known_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    command = [args.bin_dir / "run_causal_conv1d", "--bench", "--provider", "all", "--json"]
    command += ["--device", "0", "--cudnn", pytorch_cudnn_folder(), *passed_on]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    if report["status"] != "passed":
        print(f"{report['status']}: {report['reason']}", file=sys.stderr)
        return 1
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print_table(report["rows"])
    print(f"An LFM2 step, without / with our kernels: {pair(lfm2_step_millis(), 1)} ms")
    return 0


if __name__ == "__main__":
    sys.exit(main())

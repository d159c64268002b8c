#!/usr/bin/env python3
"""Confirm a sample's dump with PyTorch in f64, a second reference that shares nothing with ours.

    mkdir out && run_from_heuristics --dump out --json > out/report.json
    scripts/crosscheck.py out [more folders]

Each folder holds the NumPy files and the report. Exits 1 if any result disagrees.
"""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformer_formulas
from torch import Tensor
from torch.nn import functional

Json = dict[str, Any]
Tensors = dict[str, Tensor]

# Relative L2 bounds, for a plan that takes no shortcut.
BOUNDS = {"f64": 1e-12, "f32": 2e-5, "f16": 1e-3, "bf16": 8e-3, "f8": 6e-2, "f4": 8e-3, "i8": 0.0}
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda t: t,
    "relu": functional.relu,
    "clamp": functional.hardtanh,
    "sigmoid": torch.sigmoid,
    "swish": functional.silu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "hard-swish": functional.hardswish,
}


def convolve(problem: Json, x: Tensor, w: Tensor) -> Tensor:
    ends = zip(reversed(problem["pad"]), reversed(problem["post_pad"]), strict=True)
    x = functional.pad(x, [size for pair in ends for size in pair])
    if problem["mode"] == "convolution":
        w = w.flip(list(range(2, w.dim())))
    conv = getattr(functional, f"conv{w.dim() - 2}d")
    return conv(x, w, None, problem["stride"], 0, problem["dilation"], problem["groups"])


def gradients(output: Tensor, dy: Tensor, inputs: Tensors) -> Tensors:
    found = torch.autograd.grad(output, list(inputs.values()), dy)
    return {f"d{name}": gradient for name, gradient in zip(inputs, found, strict=True)}


def fprop(problem: Json, data: Tensors) -> Tensors:
    t, results = convolve(problem, data["x"], data["w"]), {}
    for step in problem.get("epilogue", []):
        match step:
            case {"residual": {"alpha": alpha, "alpha2": alpha2}}:
                t = alpha * t + alpha2 * data["z"]
            case {"activate": name}:
                t = ACTIVATIONS[name](t)
            case {"multiply": {"value": value}}:
                t = t * value
            case "scale":
                t = t * data["scale"]
            case "bias":
                t = t + data["b"]
            case "amax":
                results["amax"] = t.abs().max()
            case _:
                raise ValueError(f"unknown epilogue step {step}")
    if problem["dtype"] == "i8":
        return {"y": (t.float() * problem["alpha"]).round().clamp(-128, 127).double()}
    return results | {"y": t * problem["alpha"]}


def causal(x: Tensor, w: Tensor) -> Tensor:
    return functional.conv1d(functional.pad(x, (w.shape[-1] - 1, 0)), w[:, None], groups=w.shape[0])


def streamed(problem: Json, data: Tensors, given: Tensors) -> Tensors:
    ends = torch.tensor(problem["lengths"]) + problem["steps"]
    is_token = torch.arange(data["x"].shape[-1]) < ends[:, None, None]
    y = functional.silu(causal(data["x"], data["w"]) + data["b"][:, None]) * is_token
    return {"y": y} | (gradients(y, data["dy"], given) if "dy" in data else {})


def expected(problem: Json, data: Tensors) -> Tensors:
    def inputs(*names: str) -> Tensors:
        return {name: data[name].requires_grad_() for name in names}

    if problem.get("family") in transformer_formulas.FAMILIES:
        return transformer_formulas.FAMILIES[problem["family"]](problem, data)
    if "mixer_width" in problem:
        given = inputs("x", "w_proj", "w_mixer", "skip")
        p = [causal(data["x"][:, :, i], data["w_proj"][:, i]) for i in range(3)]
        y = causal(p[1] * p[2], data["w_mixer"]) + data["skip"][:, None] * p[1] * p[2]
        return {"y": y, "y_gated": y * p[0]} | gradients(y * p[0], data["dy"], given)
    if "steps" in problem:
        return streamed(problem, data, inputs("x", "w", "b"))
    if "width" in problem:
        given = inputs("x", "w", "b")
        y = ACTIVATIONS[problem["activation"]](causal(data["x"], data["w"]) + data["b"][:, None])
        return {"y": y} | gradients(y, data["dy"], given)
    if "second_layer" in problem:
        given = inputs("w1", "w2")
        h = functional.relu(convolve(problem, data["x"], data["w1"]))
        y = convolve(problem["second_layer"], h, data["w2"])
        loss_scale = float(np.float32((y.numel() / y.shape[1]) ** -0.5))  # A graph's scalar is f32.
        dy = (y - data["target"]).detach() * loss_scale
        return {"h": h, "dy": dy} | gradients(y, dy, given)
    if "dz" in data:
        given = inputs("scale", "bias", "w")
        z = data["x"] * data["scale"] + data["bias"]
        return gradients(convolve(problem, z.relu(), data["w"]), data["dy"], given | {"z": z})
    if problem["op"] == "fprop":
        return fprop(problem, data)
    name = {"dgrad": "x", "wgrad": "w"}[problem["op"]]
    given = inputs(name)
    return {name: gradients(convolve(problem, data["x"], data["w"]), data["y"], given)[f"d{name}"]}


def bound(report: Json) -> float:
    problem = report["problem"]
    chosen = [plan for plan in report["plans"] if plan["tag"] == report["chosen"]]
    notes = {note for plan in chosen if plan["outcome"] == "passed" for note in plan["notes"]}
    if "scale_1" in report["tensors"]:
        return 2 * BOUNDS[problem["dtype"]]  # A block rounds twelve times from x to y.
    if problem["dtype"] == "i8" and "epilogue" in problem:
        return 1e-3  # An f32 epilogue may round a near-tie the other way.
    # An imprecise plan takes a shortcut that its notes do not declare.
    if any(plan.get("imprecise") for plan in chosen):
        notes |= {"TENSOR_CORE", "REDUCED_PRECISION_REDUCTION"}
    if problem["dtype"] == "f32" and notes & {"TENSOR_CORE", "DOWN_CONVERT_INPUTS"}:
        return 2e-3
    has_shortcut = notes & {"REDUCED_PRECISION_REDUCTION", "WINOGRAD", "FFT"}
    return BOUNDS[problem["dtype"]] * (20 if has_shortcut else 1)


def confirm(folder: Path) -> bool:
    report = json.loads((folder / "report.json").read_bytes())
    data = {file.stem: torch.from_numpy(np.load(file)).double() for file in folder.glob("*.npy")}
    report["tensors"] = list(data)
    errors = {
        name: float((data[name] - want).detach().norm() / want.detach().norm().clamp_min(1e-300))
        for name, want in expected(report["problem"], data).items()
    }
    agrees = all(error <= bound(report) for error in errors.values())
    listed = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    print(f"{'agrees' if agrees else 'DIFFERS'}  {folder}: {listed} (bound {bound(report):.0e})")
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path)
    folders = parser.parse_args().folders
    try:
        verdicts = [confirm(folder) for folder in folders]
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"a folder is not a whole dump with its report.json: {error!r}")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())

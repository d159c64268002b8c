"""Keeping cuDNN's known defects away from PyTorch."""

import json
import os
import threading
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends, sdpa_kernel

from .._native import known_defects
from . import convolution, hooks
from .attention import Attention
from .problem import cudnn_version

ERRATA = "CUDNN_ERRATA_JSON_FILE"
# A rule holds for every shape, so only engines that few layers need are blocked.
BLOCKED = {"wgrad-long-stride": "ConvBwdFilter", "dgrad-transposed-part-tile": "ConvBwdData"}
OTHER_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
SDPA = torch.ops.aten.scaled_dot_product_attention.default

_libraries: list[torch.library.Library] = []
_met: dict[Hashable, list[str]] = {}
# PyTorch's switches for its backends are the whole process's.
_switches = threading.RLock()


def is_protected() -> bool:
    return bool(_libraries)


def _sightings() -> list[tuple[str, int, list[int]]]:
    """Where each blocked defect was seen with this cuDNN: its id, the architecture, the engines."""
    return [
        (id, arch, engines)
        for id in BLOCKED
        for cudnn, arch, engines in known_defects()[id]["seen"]
        if cudnn == cudnn_version()
    ]


def _name_errata() -> None:
    rules = []
    if own := os.environ.get(ERRATA):
        try:
            rules = list(json.loads(Path(own).read_bytes())["rules"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RuntimeError(
                f"{ERRATA} names {own}, which has no readable rules: {error!r}"
            ) from None
    for id, engine in sorted({(id, it) for id, _, engines in _sightings() for it in engines}):
        rule = {"rule_id": id, "operation": BLOCKED[id], "engine": engine}
        rules.append(rule | {"cudnn_version_start": 0, "cudnn_version_end": -1})
    # No folder need be writable, and nothing can delete the file before PyTorch reads it.
    descriptor = os.memfd_create("errata")
    with open(descriptor, "w", closefd=False) as file:
        json.dump({"version": 1, "rules": rules}, file)
    os.environ[ERRATA] = f"/proc/{os.getpid()}/fd/{descriptor}"


def _convolve(invocation: hooks.Invocation, run: Callable[[], Any]) -> object:
    first = invocation.args[0]
    if not first.is_cuda:
        return run()
    if (met := _met.get(key := invocation.signature())) is None:
        try:
            problem = convolution.Convolution(invocation.named())
            met = problem.defects(problem.results)
        except (ValueError, OverflowError):
            # PyTorch has its own words for a call that is not valid.
            return run()
        major, minor = torch.cuda.get_device_capability(first.device)
        blocked = {id for id, arch, _ in _sightings() if arch == 10 * major + minor}
        met = _met[key] = [id for id in met if id not in blocked]
    return _without_cudnn(invocation, run) if met else run()


def _without_cudnn(invocation: hooks.Invocation, run: Callable[[], Any]) -> object:
    with _switches:
        was_enabled = torch.backends.cudnn.enabled
        torch._C._set_cudnn_enabled(False)
        try:
            # That operator takes the switch as an argument.
            is_traced = invocation.op == "_convolution"
            results = torch.ops.aten.convolution(*invocation.args[:9]) if is_traced else run()
        finally:
            torch._C._set_cudnn_enabled(was_enabled)
    # Compiled code counts on the layout that cuDNN would have given.
    named = invocation.named()
    layouts = {suggest_memory_format(named[name]) for name in ("input", "weight")}
    layouts -= {torch.contiguous_format}
    if not layouts or not was_enabled or named["input"].dtype == torch.float64:
        return results

    def laid_out(result: Tensor | None) -> Tensor | None:
        if result is None or result.dim() == 1:
            return result
        return result.contiguous(memory_format=next(iter(layouts)))

    return tuple(map(laid_out, results)) if isinstance(results, tuple) else laid_out(results)


def _attention_defects(invocation: hooks.Invocation, trains: bool) -> list[str]:
    if (met := _met.get(key := (invocation.signature(), trains))) is None:
        try:
            met = Attention(invocation.named()).defects(["output", "query gradient"][: 1 + trains])
        except (ValueError, IndexError):  # Nor would cuDNN take such a call.
            met = []
        _met[key] = met
    return met


def _attend(*args: Tensor, **kwargs: object) -> Tensor:
    trains = torch.is_grad_enabled() and any(it.requires_grad for it in args[:3])
    # Compiled code may be reused at sizes that are not known yet.
    numbers = (n for it in (*args, *kwargs.values()) for n in getattr(it, "shape", [it]))
    is_open = any(isinstance(number, torch.SymInt | torch.SymFloat) for number in numbers)
    if not is_open and not _attention_defects(hooks.Invocation(SDPA._opname, args, kwargs), trains):
        return SDPA.decompose(*args, **kwargs)
    with _switches:
        allowed = [backend for backend in _cur_sdpa_kernel_backends() if backend in OTHER_BACKENDS]
        with sdpa_kernel(allowed or OTHER_BACKENDS):
            return SDPA.decompose(*args, **kwargs)


def _refuse(invocation: hooks.Invocation, run: Callable[[], Any]) -> object:
    """For code in which the choice of cuDNN was made earlier, as in an exported model."""
    if not invocation.args[0].is_nested and (
        met := _attention_defects(invocation, bool(invocation.args[4]))
    ):
        raise RuntimeError(
            f"This call names cuDNN's attention itself, and meets the known defect {met[0]}. "
            "Export or trace the model again after protect()."
        )
    return run()


def protect() -> None:
    """Keeps cuDNN's known defects away from this process. Call it at the top of the script.

    It blocks up to two engines through an errata file, to which it adds the rules of your own.
    Any other convolution or attention that meets a defect's condition goes to PyTorch's kernels.
    Once cuDNN has run it is too late, and this raises a RuntimeError.
    """
    if is_protected():
        return
    if "libcudnn_engines_precompiled" in Path("/proc/self/maps").read_text():
        raise RuntimeError(
            "protect() came too late: cuDNN has run, and PyTorch reads its errata only once. "
            "Call it at the top of the script."
        )
    _name_errata()
    hooks.add(convolution.OPS, _convolve)
    hooks.add(["_scaled_dot_product_cudnn_attention"], _refuse)
    _libraries.append(torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for key in ("AutogradCUDA", "CUDA"):
            _libraries[0].impl(SDPA, torch.compiler.disable(_attend), key)
    # Code that an unprotected run compiled has cuDNN's attention built in.
    torch.compiler.config.cache_key_tag += " cudnn_samples.protect"

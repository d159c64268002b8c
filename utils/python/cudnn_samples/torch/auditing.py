"""Checking each distinct call the first time that it runs."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch

from .._native import known_defects
from . import attention, batch_norm, convolution, hooks
from .judge import judge
from .modules import running_module
from .problem import Inconclusive, Problem, Uncheckable
from .protecting import is_protected
from .report import Call, summary

# cuDNN's other operators, which the report lists as not checked.
OTHERS = [
    "_cudnn_attention_forward",
    "_cudnn_ctc_loss",
    "_cudnn_rnn",
    "cudnn_affine_grid_generator",
    "cudnn_convolution_add_relu",
    "cudnn_convolution_relu",
    "cudnn_grid_sampler",
]
MOST_TRIES = 20


def _problem(invocation: hooks.Invocation) -> Problem:
    if invocation.op in OTHERS or invocation.args[0].is_nested:
        raise Uncheckable("the audit has no reference for it")
    if invocation.op in attention.OPS:
        return attention.Attention(invocation.named(), invocation.op)
    kind = convolution.Convolution if invocation.op in convolution.OPS else batch_norm.BatchNorm
    return kind(invocation.named())


def _settings() -> Hashable:
    """Those that make PyTorch choose another kernel for the same tensors."""
    cudnn = torch.backends.cudnn
    return cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision


def has_compiled() -> bool:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"] > 0


class Audit:
    """While it is entered, it checks every thread's calls. See `audit`."""

    def __init__(self, on_call: Callable[[int, Call], None] | None = None) -> None:
        self.calls: list[Call] = []
        self._on_call = on_call
        self._settled: set[Hashable] = set()
        self._places: dict[Hashable, int] = {}
        self._tries: Counter[Hashable] = Counter()
        self._modules: dict[Hashable, str | None] = {}
        self._lock = threading.Lock()

    @property
    def incorrect(self) -> list[Call]:
        return [call for call in self.calls if call.status == "incorrect"]

    def __str__(self) -> str:
        return summary(self.calls, has_compiled())

    def __enter__(self) -> "Audit":
        hooks.add([*convolution.OPS, *attention.OPS, *batch_norm.OPS, *OTHERS], self._see)
        return self

    def __exit__(self, *_: object) -> None:
        hooks.remove(self._see)
        print(self, file=sys.stderr)

    def _see(self, invocation: hooks.Invocation, run: Callable[[], Any]) -> object:
        results, key = run(), (invocation.signature(), _settings())
        if key not in self._settled:
            with self._lock, torch.no_grad():
                call = self._check(invocation, results, key)
                place = self._places.setdefault(key, len(self.calls))
                self.calls[place : place + 1] = [call]
                if self._on_call:
                    self._on_call(place, call)
        return results

    def _check(self, invocation: hooks.Invocation, results: object, key: Hashable) -> Call:
        call, first = Call(invocation.op, None, str(invocation.args[0].device)), invocation.args[0]
        self._settled.add(key)
        try:
            problem = _problem(invocation)
            call.module = self._module_of(problem)
            call.command = f"cudnn_stress {problem.flags(problem.results[0])}"
            is_cudnn = first.is_cuda and (
                "cudnn" in call.op or "conv" in call.op and torch.backends.cudnn.enabled
            )
            is_exposed = is_cudnn and not is_protected()
            call.risks = problem.defects(problem.results) if is_exposed else []
            if first.is_cuda and torch.cuda.is_current_stream_capturing():
                raise Inconclusive("it ran only in a CUDA graph")
            finding = judge(problem, results if isinstance(results, tuple) else [results])
        except (Inconclusive, torch.OutOfMemoryError) as error:
            call.reason = str(error) if isinstance(error, Inconclusive) else "no memory was free"
            self._tries[key] += 1
            if self._tries[key] < MOST_TRIES:
                self._settled.remove(key)
        except Uncheckable as reason:
            call.reason, call.module = str(reason), call.module or running_module(None)
        except Exception as error:  # The audit must never end a training run.
            call.reason = f"the check failed with {error!r}"
        else:
            call.status = "passed" if finding.excess <= 1 else "incorrect"
            call.result, call.rel_error = finding.result, finding.rel_error
            call.command = f"cudnn_stress {problem.flags(finding.result)}"
            if call.status == "incorrect" and is_exposed:
                symptoms = ["wrong"] + ["nan"] * (finding.rel_error == float("inf"))
                met = problem.defects([finding.result])
                call.defect = next(
                    (id for id in met if known_defects()[id]["symptom"] in symptoms), None
                )
        return call

    def _module_of(self, problem: Problem) -> str | None:
        """Autograd's threads know no module, so a backward call takes its forward call's."""
        if problem.is_backward:
            return self._modules.get(problem.layer)
        self._modules[problem.layer] = running_module(problem.weight)
        return self._modules[problem.layer]


def audit() -> Audit:
    """Checks the convolutions, attention and batch norms in a `with` block, and prints a report.

    The first time that each distinct call runs, forward or backward, it is recomputed in f64 from
    its own tensors. The model's results and random numbers stay as they are.

        with audit() as found:
            loss(model(batch)).backward()
        assert not found.incorrect
    """
    return Audit()

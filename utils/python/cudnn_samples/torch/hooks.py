"""Standing between PyTorch's operators and their kernels.

A hook lies below autograd and autocast. So it sees the tensors that the kernel gets, on any thread
and in compiled code too, and the model cannot tell that it is there.
"""

import functools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

BELOW = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)


@dataclass(slots=True)
class Invocation:
    """One call of an operator."""

    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def named(self) -> dict[str, Any]:
        schema = getattr(torch.ops.aten, self.op).default._schema.arguments
        given = zip((argument.name for argument in schema), self.args, strict=False)
        defaults = {argument.name: argument.default_value for argument in schema}
        return defaults | dict(given) | self.kwargs

    def signature(self) -> Hashable:
        """All but the tensors' values."""
        # A batch norm's momentum may change at every step, and chooses no kernel.
        args = self.args[:6] + self.args[7:] if self.op.endswith(("_norm", "_legit")) else self.args
        return (self.op, *map(_describe, args), *map(_describe, self.kwargs.values()))


def _describe(value: object) -> Hashable:
    if isinstance(value, torch.Tensor):
        return (
            (None if value.is_nested else (value.shape, value.stride())),
            value.dtype,
            value.device,
        )
    return tuple(map(_describe, value)) if isinstance(value, list) else value


Hook = Callable[[Invocation, Callable[[], Any]], Any]

_hooks: dict[str, tuple[Hook, ...]] = {}
_libraries: dict[str, torch.library.Library] = {}
_thread = threading.local()


def _kernel(op: str) -> Callable[..., Any]:
    redispatch = getattr(torch.ops.aten, op).default.redispatch

    def kernel(keys: torch.DispatchKeySet, *args: torch.Tensor, **kwargs: object) -> object:
        run = functools.partial(redispatch, keys & BELOW, *args, **kwargs)
        # One operator may call another, and tracing calls them on tensors with no values.
        has_values = args[0] is not None and not args[0].is_meta and not args[0].is_mkldnn
        if getattr(_thread, "is_inside", False) or not has_values:
            return run()
        invocation = Invocation(op, args, kwargs)
        for hook in _hooks[op]:
            run = functools.partial(hook, invocation, run)
        _thread.is_inside = True
        try:
            return run()
        finally:
            _thread.is_inside = False

    return torch.compiler.disable(kernel)


def add(ops: list[str], hook: Hook) -> None:
    """`hook` gets each call and a function that runs it, and returns the results."""
    for op in filter(lambda op: hasattr(torch.ops.aten, op), ops):
        _hooks[op] = (*_hooks.get(op, ()), hook)
        if op not in _libraries:
            _libraries[op] = torch.library.Library("aten", "IMPL")
            _libraries[op].impl(op, _kernel(op), "BackendSelect", with_keyset=True)


def remove(hook: Hook) -> None:
    for op in list(_libraries):
        _hooks[op] = tuple(other for other in _hooks[op] if other != hook)
        if not _hooks[op]:
            _libraries.pop(op)._destroy()

"""Naming the module that made a call."""

import inspect

from torch import Tensor, fx, nn


def _is_like(module: nn.Module, weight: Tensor) -> int:
    own = module._parameters.get("weight")
    return 0 if own is None or own.shape != weight.shape else 1 + (own is weight)


def running_module(weight: Tensor | None) -> str | None:
    """The innermost module on this thread's stack, by its path from the outermost."""
    stack, frame = [], inspect.currentframe()
    while frame:
        is_call = frame.f_code is nn.Module._call_impl.__code__
        # The compiler's own modules are none of the model's.
        if is_call and not isinstance(frame.f_locals["self"], fx.GraphModule):
            stack.append(frame.f_locals["self"])
        frame = frame.f_back
    if not stack:
        return None
    module = stack[0]
    # Compiled code calls no submodule, so the weight has to tell which it stands for.
    if weight is not None:
        module = max(module.modules(), key=lambda inner: _is_like(inner, weight))
    path = next((name for name, other in stack[-1].named_modules() if other is module), "")
    return path.replace("_orig_mod.", "").removesuffix("_orig_mod") or type(module).__name__

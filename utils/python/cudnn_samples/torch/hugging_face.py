"""Giving our causal conv1d to the models of Hugging Face's transformers."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from .causal import causal_conv1d_fn, causal_conv1d_update

FUNCTIONS: list[Callable[..., Any]] = [causal_conv1d_fn, causal_conv1d_update]


def _in_place_of(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """A model passes all its keyword arguments on, and only its own function can dilate."""
    known = set(inspect.signature(ours).parameters)

    @functools.wraps(theirs)
    def replacement(*args: object, **kwargs: object) -> object:
        if kwargs.get("dilation", 1) != 1:
            return theirs(*args, **kwargs)
        return ours(*args, **{name: value for name, value in kwargs.items() if name in known})

    return replacement


def use_causal_conv1d() -> None:
    """Makes transformers' Mamba, Mamba-2, LFM2 and their like use our causal conv1d.

    It stands in for the package `causal_conv1d`, and changes the models that are imported already.
    """
    package = importlib.util.module_from_spec(ModuleSpec("causal_conv1d", None))
    sys.modules[package.__name__] = package
    models = [
        it
        for name, it in sys.modules.items()
        if name.startswith("transformers.models.") and ".modeling_" in name
    ]
    for ours in FUNCTIONS:
        setattr(package, ours.__name__, ours)
        for model in models:
            if theirs := vars(model).get(ours.__name__):
                setattr(model, ours.__name__, _in_place_of(theirs, ours))

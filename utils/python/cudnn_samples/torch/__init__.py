"""For PyTorch: check a model's cuDNN calls, keep cuDNN's defects away, and run causal conv1d."""

from .auditing import Audit, audit
from .causal import b2b_causal_conv1d_fn, causal_conv1d_fn, causal_conv1d_update
from .hugging_face import use_causal_conv1d
from .protecting import protect
from .report import Call

__all__ = [
    "Audit",
    "Call",
    "audit",
    "b2b_causal_conv1d_fn",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "protect",
    "use_causal_conv1d",
]

"""cuDNN's graphs, with an f64 reference for each, and no plan that is known to be wrong.

`cudnn_samples.torch` has what is for PyTorch alone.
"""

from ._native import CudnnError, Filter, Graph, NoPlanError, Plan, Tensor, Verdict, known_defects

__all__ = [
    "CudnnError",
    "Filter",
    "Graph",
    "NoPlanError",
    "Plan",
    "Tensor",
    "Verdict",
    "known_defects",
]

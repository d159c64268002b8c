from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal, TypeAlias, TypedDict, final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

_Path: TypeAlias = str | PathLike[str]
_Device: TypeAlias = int | _Path
_Sizes: TypeAlias = int | Sequence[int]
_Key: TypeAlias = Tensor | str
_Norm: TypeAlias = Literal["layer", "rms", "adaptive_layer", "batch", "instance"]
_Pool: TypeAlias = Literal["max", "average"]

class CudnnError(RuntimeError): ...
class NoPlanError(CudnnError): ...

@final
class Tensor: ...

class _AttentionOptions(TypedDict, total=False):
    scale: float | None
    softcap: float | None
    mask: Literal["none", "causal", "bottom_right"]
    window: int | None
    lengths: Sequence[Tensor] | None
    pages: Sequence[Tensor] | None
    bias: Tensor | None
    slopes: Tensor | None
    sinks: Tensor | None
    offsets_of_o: Tensor | None
    bias_is_fixed: bool
    deterministic: bool
    dropout: tuple[float, Tensor, Tensor] | None
    change: Callable[[Graph, Tensor], Tensor] | None

class _ConvOptions(TypedDict, total=False):
    pad: _Sizes
    post_pad: _Sizes | None
    stride: _Sizes
    dilation: _Sizes
    flip: bool

class _Defect(TypedDict):
    description: str
    remedy: str
    symptom: str
    seen: list[tuple[int, int, list[int]]]

def known_defects() -> dict[str, _Defect]: ...

@final
class Filter:
    def __new__(
        cls,
        *,
        deterministic: bool = False,
        tf32: bool = True,
        max_workspace: int | None = None,
        avoid_compiling: bool = False,
        allow_defects: bool = False,
        errata: _Path | None = None,
    ) -> Filter: ...

@final
class Verdict:
    passed: bool
    rel_error: float
    message: str
    def __bool__(self) -> bool: ...

@final
class Plan:
    tag: str
    notes: list[str]
    time_us: float | None
    workspace_bytes: int | None
    def execute(self, tensors: dict[Any, Any], *, stream: int | None = None) -> None: ...
    def verify(self) -> Verdict: ...
    def save(self, path: _Path) -> None: ...

@final
class Graph:
    def tensor(
        self,
        shape: Sequence[int],
        dtype: object,
        *,
        name: str | None = None,
        strides: Sequence[int] | None = None,
        channels_last: bool = False,
        offsets: Tensor | None = None,
    ) -> Tensor: ...
    def tensor_like(self, array: object, name: str | None = None) -> Tensor: ...
    def scalar(self, name: str, rank: int = 4) -> Tensor: ...
    def constant(self, value: float, rank: int = 4) -> Tensor: ...
    def output(
        self,
        result: Tensor,
        name: str | None = None,
        *,
        dtype: object = None,
        strides: Sequence[int] | None = None,
    ) -> Tensor: ...
    def update(self, input: Tensor, result: Tensor) -> None: ...
    def with_type(self, tensor: Tensor, dtype: object, *, math: object = None) -> Tensor: ...
    def shape(self, tensor: _Key) -> list[int]: ...
    def strides(self, tensor: _Key) -> list[int]: ...
    def dtype(self, tensor: _Key) -> str: ...
    def conv_fprop(self, x: Tensor, w: Tensor, **options: Unpack[_ConvOptions]) -> Tensor: ...
    def conv_dgrad(
        self, dy: Tensor, w: Tensor, shape: Sequence[int], **options: Unpack[_ConvOptions]
    ) -> Tensor: ...
    def conv_wgrad(
        self, x: Tensor, dy: Tensor, shape: Sequence[int], **options: Unpack[_ConvOptions]
    ) -> Tensor: ...
    def pointwise(self, mode: str, *operands: Tensor, **parameters: float) -> Tensor: ...
    def add(self, a: Tensor, b: Tensor) -> Tensor: ...
    def sub(self, a: Tensor, b: Tensor) -> Tensor: ...
    def mul(self, a: Tensor, b: Tensor) -> Tensor: ...
    def div(self, a: Tensor, b: Tensor) -> Tensor: ...
    def relu(self, x: Tensor) -> Tensor: ...
    def gelu(self, x: Tensor) -> Tensor: ...
    def swish(self, x: Tensor) -> Tensor: ...
    def sigmoid(self, x: Tensor) -> Tensor: ...
    def tanh(self, x: Tensor) -> Tensor: ...
    def exp(self, x: Tensor) -> Tensor: ...
    def position(self, tensor: Tensor, axis: int) -> Tensor: ...
    def matmul(self, a: Tensor, b: Tensor) -> Tensor: ...
    def grouped_matmul(self, tokens: Tensor, weights: Tensor, starts: Tensor) -> Tensor: ...
    def dequantize(self, x: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor: ...
    def reduce(self, how: str, x: Tensor, shape: Sequence[int]) -> Tensor: ...
    def channel_sums(self, x: Tensor) -> list[Tensor]: ...
    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor: ...
    def transpose(self, x: Tensor, first: int, second: int) -> Tensor: ...
    def bernoulli(
        self, probability: float, shape: Sequence[int], seed: Tensor, offset: Tensor
    ) -> Tensor: ...
    def norm(
        self,
        kind: _Norm,
        x: Tensor,
        scale: Tensor,
        bias: Tensor | None = None,
        *,
        eps: float = 1e-5,
    ) -> Tensor: ...
    def norm_training(
        self,
        kind: _Norm,
        x: Tensor,
        scale: Tensor,
        bias: Tensor | None = None,
        *,
        eps: float = 1e-5,
        running: Sequence[Tensor] | None = None,
        momentum: float = 0.1,
    ) -> tuple[Tensor, Tensor | None, Tensor]: ...
    def norm_backward(
        self,
        kind: _Norm,
        x: Tensor,
        scale: Tensor,
        dy: Tensor,
        mean: Tensor | None,
        inv_std: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor | None]: ...
    def pool(
        self,
        kind: _Pool,
        x: Tensor,
        window: _Sizes,
        *,
        stride: _Sizes | None = None,
        pad: _Sizes = 0,
    ) -> Tensor: ...
    def pool_with_indices(
        self, x: Tensor, window: _Sizes, *, stride: _Sizes | None = None, pad: _Sizes = 0
    ) -> list[Tensor]: ...
    def pool_backward(
        self,
        kind: _Pool,
        dy: Tensor,
        shape: Sequence[int],
        window: _Sizes,
        *,
        indices: Tensor | None = None,
        stride: _Sizes | None = None,
        pad: _Sizes = 0,
    ) -> Tensor: ...
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, **given: Unpack[_AttentionOptions]
    ) -> Tensor: ...
    def attention_training(
        self, q: Tensor, k: Tensor, v: Tensor, **given: Unpack[_AttentionOptions]
    ) -> list[Tensor]: ...
    def attention_backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        o: Tensor,
        statistics: Tensor,
        d_o: Tensor,
        **given: Unpack[_AttentionOptions],
    ) -> list[Tensor]: ...
    def reference(self, inputs: dict[Any, Any]) -> dict[_Key, NDArray[np.float64]]: ...
    def plan(
        self, device: _Device = 0, *, filter: Filter | None = None, cache: _Path | None = None
    ) -> Plan: ...
    def plans(
        self,
        device: _Device = 0,
        *,
        filter: Filter | None = None,
        heuristics: Sequence[str] | None = None,
    ) -> list[Plan]: ...
    def autotune(
        self,
        device: int = 0,
        *,
        filter: Filter | None = None,
        count: int = 16,
        cache: _Path | None = None,
    ) -> Plan: ...
    def load_plan(
        self, path: _Path, device: _Device = 0, *, filter: Filter | None = None
    ) -> Plan: ...
    def defects(self, cudnn_version: int) -> list[str]: ...

@final
class CausalPass:
    def __new__(
        cls,
        place: Sequence[int],
        sizes: Sequence[int],
        dtype: object,
        is_backward: bool,
        *,
        silu: bool = False,
        channels_last: bool = False,
        f32_weights: bool = False,
        slice: Sequence[int] | None = None,
        is_numbered: bool = False,
        proj_width: int | None = None,
    ) -> CausalPass: ...
    @property
    def parts(self) -> int: ...
    def launch(self, tensors: Sequence[int], part_stride: int, numbers: int) -> None: ...

@final
class CausalUpdate:
    def __new__(
        cls,
        place: Sequence[int],
        sizes: Sequence[int],
        dtype: object,
        *,
        silu: bool,
        x_strides: Sequence[int],
        states: Sequence[int],
        state_strides: Sequence[int],
        f32_weights: bool,
        has_rings: bool,
        is_aligned: bool,
    ) -> CausalUpdate: ...
    def launch(self, addresses: Sequence[int]) -> None: ...

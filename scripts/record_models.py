#!/usr/bin/env python3
"""Record a small model the way that a user would, as input for cudnn_profile. It needs a GPU.

    scripts/record_models.py resnet resnet.json.gz     # two training steps of ResNet-50
    scripts/record_models.py transformer blocks.json.gz
    scripts/record_models.py llama llama.json.gz       # it needs transformers
    scripts/record_models.py jax model.hlo             # the gradient of a convolutional network

Each function is also an example of how to record your own model.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

# Each model imports only its own framework.
if TYPE_CHECKING:
    from jax import Array
    from torch import Tensor, nn


def trace(model: "nn.Module", batch: "Tensor", file: Path) -> None:
    import torch

    def step() -> None:
        result = model(batch)
        getattr(result, "logits", result).float().square().mean().backward()

    step()  # Benchmark mode searches during the first step, which is no part of a later one.
    with torch.profiler.profile(
        record_shapes=True,
        with_stack=True,  # This names the modules.
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=2),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(file)),
    ) as profiler:
        for _ in range(3):
            step()
            torch.cuda.synchronize()
            profiler.step()


def resnet(file: Path) -> None:
    import torch
    import torchvision

    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().cuda().half().to(memory_format=torch.channels_last)
    images = torch.randn(8, 3, 224, 224, device="cuda", dtype=torch.half)
    trace(model, images.contiguous(memory_format=torch.channels_last), file)


def transformer(file: Path) -> None:
    import torch

    layer = torch.nn.TransformerEncoderLayer(512, 8, dropout=0.0, batch_first=True, norm_first=True)
    model = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).cuda().bfloat16()
    trace(model, torch.randn(4, 256, 512, device="cuda", dtype=torch.bfloat16), file)


def llama(file: Path) -> None:
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=8192,
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=4,
        num_attention_heads=16,
        num_key_value_heads=4,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).cuda().bfloat16()
    trace(model, torch.randint(8192, (4, 1024), device="cuda"), file)


def jax_network(file: Path) -> None:
    import jax

    def loss(filters: list["Array"], x: "Array") -> "Array":
        for weights, stride in zip(filters, (2, 1, 2), strict=True):
            axes = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, weights, (stride, stride), "SAME", None, None, axes)
            x = jax.nn.relu(x)
        return x.sum()

    shapes = [(7, 7, 8, 32), (3, 3, 32, 64), (3, 3, 64, 64)]
    filters = [jax.numpy.ones(shape, "bfloat16") for shape in shapes]
    images = jax.numpy.ones((8, 64, 64, 8), "bfloat16")
    file.write_text(jax.jit(jax.grad(loss)).lower(filters, images).compile().as_text())


MODELS: dict[str, Callable[[Path], None]] = {
    "resnet": resnet,
    "transformer": transformer,
    "llama": llama,
    "jax": jax_network,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    MODELS[args.model](args.file)

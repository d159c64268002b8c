import json
import random
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cudnn_samples.torch import audit, judge
from cudnn_samples.torch.convolution import Convolution
from torch import nn
from torch.nn import functional as F

TYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
AUDIT = ["-m", "cudnn_samples.audit", "--json", "report.json"]


class Attend(nn.Module):
    def forward(self, x):
        x = x.flatten(2).mT.unsqueeze(1).contiguous()
        return F.scaled_dot_product_attention(x, x.flip(2), x + 1, is_causal=True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Dropout(0.1))
        self.up, self.attend = nn.ConvTranspose2d(16, 16, 2, stride=2), Attend()

    def forward(self, x):
        return self.attend(self.up(self.stem(x)))


def step(model, *inputs):
    y = model(*(x.requires_grad_() for x in inputs))
    y.backward(torch.randn_like(y))
    return y


def assert_passed(found, count):
    assert [call.status for call in found.calls] == ["passed"] * count, str(found)


@pytest.fixture(params=[200, 1 << 20], ids=["sliced", "whole"])
def slices(request, monkeypatch):
    monkeypatch.setattr(judge, "_slice_limit", lambda _: request.param)


def test_random_convolutions_pass(device, slices):
    dice = random.Random(1)
    for _ in range(60):
        axes, groups, dtype = dice.randint(1, 3), dice.choice([1, 1, 2, 4]), dice.choice(TYPES)
        kernel, stride, pad, dilation = (
            [dice.randint(low, low + 2) for _ in range(axes)] for low in (1, 1, 0, 1)
        )
        channels = [groups * dice.choice([1, 3, 8]) for _ in range(2)]
        kind, more = f"Conv{axes}d", {}
        if dice.random() < 0.4:
            kind, more = f"ConvTranspose{axes}d", {"output_padding": [it - 1 for it in stride]}
        layer = getattr(nn, kind)(
            *channels, kernel, stride, pad, dilation=dilation, groups=groups, **more
        )
        x = torch.randn(
            dice.randint(1, 3), channels[0], *(dice.randint(7, 10) for _ in range(axes))
        )
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if dice.random() < 0.5 else x
        with audit() as found:
            step(layer.to(device, dtype), x.to(device, dtype))
        assert_passed(found, 2)


@pytest.mark.parametrize("dtype", TYPES[1:])
def test_random_attention_passes(device, slices, dtype):
    dice = random.Random(2)
    for _ in range(8):
        queries, keys, sharing = dice.randint(2, 40), 8 * dice.randint(1, 6), dice.choice([1, 2])
        sharing = 1 if (device, dtype) == ("cuda", torch.float32) else sharing
        q = torch.randn(2, 2 * sharing, queries, 16) * dice.choice([1, 8])
        mask = (torch.rand(2, 1, queries, keys) < 0.7).to(device)
        options = dice.choice([{}, {"is_causal": True}, {"attn_mask": mask}, {"scale": 0.05}])

        def attend(*qkv, options=options, sharing=sharing):
            return F.scaled_dot_product_attention(*qkv, enable_gqa=sharing > 1, **options)

        with audit() as found:
            step(attend, *(it.to(device, dtype) for it in (q, *torch.randn(2, 2, 2, keys, 16))))
        assert_passed(found, 2)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(9, 5), (3, 5, 40), (4, 8, 7, 7), (2, 3, 4, 5, 6)])
def test_batch_norms_pass(device, slices, dtype, shape):
    for training, affine, mean in [(True, True, 0), (True, False, 30), (False, True, 1)]:
        layer = getattr(nn, f"BatchNorm{max(len(shape) - 2, 1)}d")(shape[1], affine=affine)
        with audit() as found:
            step(
                layer.train(training).to(device, dtype),
                (torch.randn(shape) + mean).to(device, dtype),
            )
        assert_passed(found, 2)


FAULTS = {
    "halved": lambda tensor: tensor.mul_(0.5),
    "one NaN": lambda tensor: tensor[(-1,) * tensor.dim()].fill_(torch.nan),
    "one stray": lambda tensor: tensor[(0,) * tensor.dim()].add_(4 * tensor.abs().max()),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("is_bf16", [False, True])
@pytest.mark.parametrize(
    "op, index, module, result",
    [
        ("convolution", None, "stem.0", "output"),
        ("convolution_backward", 0, "up", "input gradient"),
        ("convolution_backward", 1, "up", "weight gradient"),
        ("convolution_backward", 2, "up", "bias gradient"),
        ("native_batch_norm", 0, "stem.1", "output"),
        ("native_batch_norm_backward", 0, "stem.1", "input gradient"),
        ("native_batch_norm_backward", 1, "stem.1", "weight gradient"),
        (ATTENTION, 0, "attend", "output"),
        (f"{ATTENTION}_backward", 0, "attend", "query gradient"),
        (f"{ATTENTION}_backward", 1, "attend", "key gradient"),
        (f"{ATTENTION}_backward", 2, "attend", "value gradient"),
    ],
)
def test_a_planted_fault_is_pinned_on_its_call(plant, fault, is_bf16, op, index, module, result):
    with plant(op, index, FAULTS[fault]), audit() as found, torch.autocast("cpu", enabled=is_bf16):
        step(Net(), torch.randn(2, 3, 8, 8))
    first = found.incorrect[0]
    assert (first.module, first.result, first.defect) == (module, result, None)
    assert {call.op for call in found.incorrect} == {op.lstrip("_")}


def test_it_changes_no_result_and_no_random_number(device):
    def train():
        torch.manual_seed(3)
        model = Net().to(device)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            y = step(model, torch.randn(2, 3, 8, 8, device=device))
        return [y, torch.rand(3, device=device), *model.state_dict().values()]

    with audit() as found:
        audited = [train() for _ in range(2)]
    assert_passed(found, 8)
    torch.testing.assert_close(audited[0], train(), rtol=0, atol=0)


def test_a_call_that_proves_nothing_is_skipped_and_tried_again():
    layer, x = nn.Conv1d(2, 2, 3, bias=False), torch.randn(1, 2, 9)
    with audit() as found:
        for values, reason in [(x * torch.nan, "NaN"), (x * 0, "zero")]:
            layer(values)
            assert found.calls[0].status == "skipped" and reason in str(found)
        layer(x)
    assert_passed(found, 1)


def test_an_overflow_under_a_loss_scaler_is_no_alarm(device):
    layer = nn.Conv2d(8, 8, 3).to(device).half()
    with audit() as found:
        y = layer(torch.randn(4, 8, 20, 20, device=device).half())
        y.backward(torch.randn_like(y) * 4000)
    assert not layer.weight.grad.isfinite().all() and not found.incorrect


@pytest.mark.parametrize("first_scale, index", [(4000, 1), (0, 0)])
def test_one_result_does_not_vouch_for_another(plant, first_scale, index):
    layer, x = nn.Conv2d(8, 8, 3).half(), torch.randn(4, 8, 20, 20).half().requires_grad_()
    with plant("convolution_backward", index, torch.Tensor.neg_), audit() as found:
        layer.weight.data.mul_(bool(first_scale))
        layer(x).backward(torch.randn(4, 8, 18, 18).half() * (first_scale or 1))
        assert found.calls[1].status != "passed"
        layer.reset_parameters()
        step(layer, x)
    assert len(found.incorrect) == 1


def test_a_transforms_rounding_where_no_samples_meet_is_no_alarm():
    x, dy = torch.zeros(2, 2, 2, 6, 6)
    x[0, 0, 0, 0] = x[0, 1, 4, 4] = dy[0, 0, 3, 3] = 1
    weight = torch.ones(2, 2, 3, 3)
    named = {"input": x, "weight": weight, "grad_output": dy, "output_mask": [False, True, False]}
    named |= {"transposed": False, "groups": 1, "output_padding": [0]}
    problem = Convolution(named | {"stride": [1], "padding": [1], "dilation": [1]})
    for error, passes in [(1e-7, True), (1e-2, False)]:
        dw = torch.nn.grad.conv2d_weight(x, weight.shape, dy, padding=1)
        dw[0, 0] += error
        assert (judge.judge(problem, [None, dw, None]).excess <= 1) == passes


def test_long_sums_of_equal_terms_and_a_moving_momentum_pass():
    layers = [nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3, momentum=None)]
    x = torch.rand(8, 3, 150, 150).to(memory_format=torch.channels_last)
    with audit() as found:
        for layer in layers * 3:
            layer(x).mean().backward()
    assert_passed(found, 4)


def test_padding_that_is_masked_with_the_least_number_passes(device):
    q, mask = (
        torch.randn(1, 2, 16, 16, device=device).bfloat16(),
        torch.zeros(16, 16, device=device).bfloat16(),
    )
    mask[:4] = mask[:, :4] = torch.finfo(torch.bfloat16).min
    with audit() as found:
        step(lambda q: F.scaled_dot_product_attention(q, q, q, mask)[:, :, 4:], q)
    assert_passed(found, 2)


def test_an_undefined_gradient_goes_through():
    q = torch.randn(1, 1, 3, 4, dtype=torch.double, requires_grad=True)
    with audit() as found:
        assert torch.autograd.gradcheck(F.scaled_dot_product_attention, (q, q, q))
    assert not found.incorrect


def test_compiled_code_is_checked_too(plant):
    model = torch.compile(Net(), backend="aot_eager", fullgraph=True)
    with plant("convolution_backward", 1, FAULTS["halved"]), audit() as found:
        step(model, torch.randn(2, 3, 8, 8))
    assert [call.module for call in found.incorrect] == ["up", "stem.0"]
    assert "torch.compile" in str(found)


def test_each_command_is_one_that_cudnn_stress_takes():
    with audit() as found, torch.autocast("cpu"):
        step(Net(), torch.randn(2, 3, 8, 8))
    for call in found.calls:
        program, *flags = shlex.split(call.command)
        command = [Path(sys.executable).with_name(program), *flags, "--device", "h100", "--first"]
        assert subprocess.run(command, capture_output=True).returncode in (0, 77), call.command


RANKS = """
import os, sys, torch

def train(rank):
    kernel = torch.library.get_kernel("aten::convolution", "CPU")
    library = torch.library.Library("aten", "IMPL")
    faulty = lambda *args: kernel.call_boxed(*args) + rank
    library.impl("convolution", faulty, "CPU", with_keyset=True)
    torch.nn.Conv1d(2, 2, 3)(torch.randn(1, 2, 9))

if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(train, nprocs=2)
    else:
        train(int(os.environ.get("RANK", 0)))
        os.chdir("/")
        sys.exit(int(sys.argv[2]))
"""


def statuses(file):
    return sorted(call["status"] for call in json.loads(file.read_text())["calls"])


def test_a_script_keeps_its_arguments_and_its_exit_code(python, tmp_path):
    assert python(RANKS, *AUDIT, after=["--json", "7"]).returncode == 7
    assert statuses(tmp_path / "report.json") == ["passed"]


def test_spawned_processes_are_audited(python, tmp_path):
    result = python(RANKS, *AUDIT, after=["spawn"])
    assert result.returncode == 1 and "INCORRECT: convolution in Conv1d" in result.stderr
    assert statuses(tmp_path / "report.json") == ["incorrect", "passed"]


def test_each_rank_has_its_own_report(python, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    assert python(RANKS, *AUDIT, after=["-", "0"]).returncode == 1
    assert statuses(tmp_path / "report.rank1.json") == ["incorrect"]


def test_threads_loaders_and_checkpoints_are_audited(python, tmp_path):
    script = """
import sys, threading, torch
from torch.utils import checkpoint, data

def train():
    for x in data.DataLoader(torch.randn(4, 2, 9), 2, num_workers=1):
        checkpoint.checkpoint(torch.nn.Conv1d(2, 2, 3), x, use_reentrant=False).sum().backward()

assert sys.argv[1:] == ["--", "-x"]
threading.Timer(0.5, train).start()
"""
    result = python(script, *AUDIT, after=["--", "-x"])
    assert statuses(tmp_path / "report.json") == ["passed"] * 2, result.stderr

import random

import pytest
import torch
from cudnn_samples.torch import (
    b2b_causal_conv1d_fn,
    back_to_back,
    causal_conv1d_fn,
    causal_conv1d_update,
    causal_operators,
)
from torch.nn import functional as F

TYPES = [torch.float32, torch.float16, torch.bfloat16]


def plain(x, weight, bias, activation, before=None):
    kept = weight.shape[1] - 1
    history = F.pad(x, (kept, 0)) if before is None else torch.cat([before, x], 2)
    y = F.conv1d(history, weight.unsqueeze(1), bias, groups=len(weight))
    return F.silu(y) if activation else y, history[:, :, history.shape[2] - kept :]


def strided(dice, shape, **options):
    """Channels first or last, and sometimes a slice of a larger tensor."""
    (batch, dim, length), more = shape, dice.choice([0, 3, 8])
    if dice.random() < 0.5:
        return torch.randn(batch, length, dim + more, **options).mT[:, more:]
    return torch.randn(batch, dim, length + more, **options)[:, :, more:]


def wide(*tensors):
    return [it if it is None else it.detach().cpu().double().requires_grad_() for it in tensors]


def assert_near(got, expected, dtype):
    peak = expected.abs().max().item() if expected.numel() else 0
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5) * peak
    torch.testing.assert_close(got.cpu().double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("seed", range(24))
def test_the_function_and_its_gradients_agree_with_f64(device, seed):
    dice = random.Random(seed)
    batch, dim, length = (
        dice.randint(1, 3),
        dice.choice([1, 5, 64, 64]),
        dice.choice([1, 2, 77, 600]),
    )
    width, dtype, activation = (
        dice.choice([1, 2, 4, 4, 9, 256]),
        dice.choice(TYPES),
        dice.choice([None, "silu"]),
    )
    x = strided(dice, (batch, dim, length), device=device, dtype=dtype)
    weight = (torch.randn(dim, width, device=device) / width**0.5).to(
        dice.choice([dtype, torch.float32])
    )
    bias = dice.choice([None, torch.randn_like(weight[:, 0])])
    before = dice.choice([None, strided(dice, (batch, dim, width - 1), device=device, dtype=dtype)])
    ours, theirs = (
        [it if it is None else it.requires_grad_() for it in (x, weight, bias, before)],
        wide(x, weight, bias, before),
    )
    out = dice.choice([None, x.new_empty(batch, dim, width - 1)])
    results = causal_conv1d_fn(x, weight, bias, None, before, True, out, activation)
    if before is None:
        alone = [causal_conv1d_fn(x, weight, bias, activation=activation) for _ in range(2)]
        results = alone[1], results[1]
    expected = plain(*theirs[:3], activation, theirs[3])
    gradients = [torch.randn_like(it) for it in results]
    torch.autograd.backward(results, gradients)
    torch.autograd.backward(expected, wide(*gradients))
    assert results[0].dtype == dtype and (out is None or results[1] is out)
    pairs = [(a.grad, b.grad) for a, b in zip(ours, theirs, strict=True) if a is not None]
    for got, right in [*zip(results, expected, strict=True), *pairs]:
        assert_near(got, right, dtype)


@pytest.mark.parametrize("seed", range(12))
def test_packed_sequences_agree_with_each_on_its_own(device, seed):
    dice = random.Random(seed)
    dim, width, dtype = dice.choice([3, 136]), dice.choice([1, 3, 4, 8, 9]), dice.choice(TYPES)
    lengths = [dice.choice([1, 2, 30, 200]) for _ in range(5)]
    numbers = torch.tensor([0, 1, -1, 7, 8]).repeat_interleave(torch.tensor(lengths)).repeat(2, 1)
    x = strided(dice, (2, dim, sum(lengths)), device=device, dtype=dtype)
    weight = torch.randn(dim, width, device=device, dtype=dice.choice([dtype, torch.float32]))
    ours = [it.requires_grad_() for it in (x, weight, torch.randn_like(weight[:, 0]))]
    theirs, dy = wide(*ours), torch.randn_like(x)
    parts = [plain(it, *theirs[1:], "silu")[0] for it in theirs[0].split(lengths, 2)]
    expected = torch.cat(parts, 2) * (numbers >= 0)[:, None]

    def run():
        y = causal_conv1d_fn(*ours, numbers.to(device), activation="silu")
        return y, *torch.autograd.grad(y, ours, dy)

    right = expected, *torch.autograd.grad(expected, theirs, *wide(dy))
    for is_deterministic in (True, False):
        torch.use_deterministic_algorithms(is_deterministic)
        first, second = run(), run()
        assert not is_deterministic or all(map(torch.equal, first, second))
        for got, wanted in zip(second, right, strict=True):
            assert_near(got, wanted, dtype)


@pytest.mark.parametrize("length, is_last", [(3, False), (4, False), (3, True), (8, True)])
@pytest.mark.parametrize("dtype", TYPES)
def test_steps_of_one_token_continue_a_sequence(device, dtype, length, is_last):
    x = torch.randn(3, 6, 1200, device=device, dtype=dtype).mT[:, 600:]
    weight = torch.randn(600, 4, device=device, dtype=torch.float32 if length == 4 else dtype)
    bias, slots = torch.randn_like(weight[:, 0]), torch.tensor([2, 0, -1], device=device).int()
    states = x.new_zeros(4, length, 600).mT if is_last else x.new_zeros(4, 600, length)
    steps = [
        causal_conv1d_update(it, states, weight, bias, "silu", None, slots) for it in x.unbind(2)
    ]
    expected = plain(*wide(x, weight, bias), "silu")[0] * torch.tensor([1, 1, 0])[:, None, None]
    assert_near(torch.stack(steps, 2), expected, dtype)
    assert torch.equal(states[2], F.pad(x[0], (2, 0))[:, -length:]) and not states[1::2].any()


def test_packed_sequences_stay_apart_even_with_a_nan(device):
    lengths, x = [5, 1, 9, 2], torch.randn(1, 3, 17, device=device)
    x[0, 0, 4], x[0, 1, 16] = torch.nan, torch.inf
    numbers = torch.tensor([0, 1, 2, -1]).repeat_interleave(torch.tensor(lengths))[None].int()
    weight, dy = torch.randn(3, 4, device=device, requires_grad=True), torch.randn_like(x)
    y = causal_conv1d_fn(x.requires_grad_(), weight, seq_idx=numbers.to(device), activation="swish")
    *parts, padding = x.split(lengths, 2)
    expected = torch.cat(
        [
            *(causal_conv1d_fn(it, weight, activation="silu") for it in parts),
            torch.zeros_like(padding),
        ],
        2,
    )
    gradients = [torch.autograd.grad(it, [x, weight], dy) for it in (y, expected)]
    torch.testing.assert_close([y, gradients[0]], [expected, gradients[1]], equal_nan=True)


@pytest.mark.parametrize("seed", range(24))
def test_an_update_agrees_with_one_token_at_a_time(device, seed):
    dice = random.Random(seed)
    dim, width, tokens, dtype = (
        dice.choice([3, 200]),
        dice.choice([2, 4, 17]),
        dice.choice([1, 1, 6]),
        dice.choice(TYPES),
    )
    length, slots = width - 1 + dice.choice([0, 1, 5]), dice.choice([None, [4, -1, 0], [-1, -1, 9]])
    positions = dice.choice([None, [0, 7, 100]])
    x = strided(dice, (3, dim, tokens), device=device, dtype=dtype)
    states = strided(dice, (5 if slots else 3, dim, length), device=device, dtype=dtype)
    weight = torch.randn(dim, width, device=device, dtype=dice.choice([dtype, torch.float32]))
    bias, activation = (
        dice.choice([None, torch.randn_like(weight[:, 0])]),
        dice.choice([None, "silu"]),
    )
    moved, expected = states.cpu().double(), torch.zeros(x.shape).double()
    for entry, slot in enumerate(slots or range(3)):
        for t in range(tokens if 0 <= slot < len(states) else 0):
            turn, token = positions[entry] + t if positions else 0, x[entry, :, t, None].cpu()
            history = torch.cat([moved[slot].roll(-turn, 1), token], 1)
            expected[entry, :, t] = plain(history[None], *wide(weight, bias), activation)[0][
                0, :, -1
            ]
            moved[slot] = history[:, 1:].roll(turn + 1 if positions else 0, 1)
    indices = [
        it and torch.tensor(it, device=device, dtype=torch.int32) for it in (positions, slots)
    ]
    y = causal_conv1d_update(x.squeeze(2), states, weight, bias, activation, *indices)
    assert_near(y, expected.squeeze(2), dtype)
    assert_near(states, moved, dtype)


@pytest.mark.parametrize(
    "dtype, proj_width", [(torch.float32, 3), (torch.bfloat16, 3), (torch.float16, 33)]
)
def test_the_back_to_back_block_agrees_with_f64(device, dtype, proj_width):
    shapes = [(2, 5, 3, 301), (5, 3, proj_width), (5, 20), (5,)]
    ours = [(torch.randn(it, device=device, dtype=dtype) / 2).requires_grad_() for it in shapes]
    x, w_proj, w_mixer, skip = theirs = wide(*ours)
    p = [plain(x[:, :, i], w_proj[:, i], None, None)[0] for i in range(3)]
    expected = p[0] * (plain(p[1] * p[2], w_mixer, None, None)[0] + skip[:, None] * p[1] * p[2])
    y = b2b_causal_conv1d_fn(*ours)
    y.backward(dy := torch.randn_like(y))
    expected.backward(*wide(dy))
    for got, right in [
        (y, expected),
        *((a.grad, b.grad) for a, b in zip(ours, theirs, strict=True)),
    ]:
        assert_near(got, right, dtype)
    # Meta tensors take the kernel's own operators as far as their shapes.
    metas = [it.detach().to("meta").requires_grad_() for it in ours]
    gradients = torch.autograd.grad(back_to_back.forward(*metas)[1], metas, dy.to("meta"))
    assert [it.shape for it in gradients] == shapes


def test_the_operators_pass_opcheck_and_compile(device):
    x, weight = torch.randn(2, 9, 8, device=device).mT, torch.randn(8, 4, device=device)
    torch.library.opcheck(causal_operators.update, (x, x.clone(), weight, None, True, None, None))
    torch.library.opcheck(
        causal_operators.forward, (x.requires_grad_(), weight.requires_grad_(), None, None, True)
    )
    if device == "cuda":
        shapes = [(2, 5, 3, 40), (5, 3, 3), (5, 9), (5,)]
        inputs = [torch.randn(it, device=device, requires_grad=True) for it in shapes]
        torch.library.opcheck(back_to_back.forward, inputs)
    compiled = torch.compile(causal_conv1d_fn, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, weight), causal_conv1d_fn(x, weight))


def test_a_cuda_graph_replays_both_functions(gpu):
    x, weight = torch.randn(2, 8, 50, device="cuda"), torch.randn(8, 4, device="cuda")
    states, recording = torch.zeros(2, 8, 3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(recording):
        results = [causal_conv1d_fn(x, weight), causal_conv1d_update(x, states, weight)]
    x.normal_()
    recording.replay()
    for y in results:
        assert_near(y, plain(*wide(x, weight), None, None)[0], torch.float32)


def test_a_wrong_argument_is_named():
    x, weight = torch.randn(2, 8, 5), torch.randn(8, 4)
    with pytest.raises(ValueError, match="bias has the shape"):
        causal_conv1d_fn(x, weight, torch.randn(7))
    with pytest.raises(ValueError, match="conv_state .* at least 3"):
        causal_conv1d_update(x, torch.randn(2, 8, 2), weight)


MODELS = """
import sys, torch, transformers as hf
from cudnn_samples.torch import use_causal_conv1d

sizes = dict(vocab_size=50, hidden_size=32, num_hidden_layers=2)
models = [
    hf.MambaForCausalLM(hf.MambaConfig(**sizes)),
    hf.Mamba2ForCausalLM(hf.Mamba2Config(**sizes, num_heads=4, head_dim=16, n_groups=1)),
    hf.Lfm2ForCausalLM(hf.Lfm2Config(**sizes, num_attention_heads=2, num_key_value_heads=2,
                                     layer_types=["conv", "full_attention"])),
]
tokens = torch.randint(3, 50, (2, 11), device=sys.argv[1])
torch.backends.cudnn.allow_tf32 = False

def run(model):
    output = model.to(tokens.device).eval()(tokens, labels=tokens, use_cache=False)
    decoded = model.generate(tokens, min_new_tokens=3, max_new_tokens=3,
                             return_dict_in_generate=True, output_logits=True)
    return output.logits, decoded.logits, torch.autograd.grad(output.loss, list(model.parameters()))

before = [run(model) for model in models]
use_causal_conv1d()
for model, expected in zip(models, before):
    with torch.autograd.profiler.profile() as trace:
        torch.testing.assert_close(run(model), expected, atol=1e-4, rtol=1e-4)
    assert len({it.name for it in trace.function_events if "cudnn_samples::" in it.name}) == 3
"""


def test_transformers_models_give_the_same_with_it(device, python):
    result = python(MODELS, after=[device])
    assert result.returncode == 0, result.stderr

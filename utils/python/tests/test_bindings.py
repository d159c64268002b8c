import ast
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import cudnn_samples as cs
import numpy as np
import pytest
import torch
from torch.nn import functional as F


def convolution(image, filters):
    graph = cs.Graph()
    x, w = graph.tensor_like(image, name="x"), graph.tensor_like(filters, name="w")
    y = graph.relu(graph.conv_fprop(x, w, pad=1, stride=2))
    graph.output(y, name="y")
    return graph, x, w, y


def operands(device="cpu", dtype=torch.half, layout=torch.channels_last):
    shapes = [(2, 16, 9, 9), (8, 16, 3, 3)]
    return [torch.randn(it).to(device, dtype, memory_format=layout) for it in shapes]


def reference(build, *arrays):
    graph = cs.Graph()
    inputs = [graph.tensor_like(array) for array in arrays]
    results = build(graph, *inputs)
    results = [
        graph.output(it) for it in (results if isinstance(results, list | tuple) else [results])
    ]
    values = graph.reference(dict(zip(inputs, arrays, strict=True)))
    return [torch.from_numpy(values[it]) for it in results]


@pytest.mark.parametrize("dtype", [torch.half, torch.float, torch.double])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_numpy_arrays_have_a_reference_and_a_plan_on_a_device_profile(dtype, layout):
    image, filters = operands(dtype=dtype, layout=layout)
    graph, x, w, y = convolution(image.numpy(), filters.numpy())
    expected = F.conv2d(image.double(), filters.double(), padding=1, stride=2).relu()
    np.testing.assert_allclose(
        graph.reference({x: image.numpy(), w: filters})[y], expected, atol=1e-12
    )
    if (dtype, layout) != (torch.double, torch.channels_last):
        assert "RELU_FWD_eng" in graph.plan(device="h100").tag


def test_each_kind_of_operation_agrees_with_pytorch():
    x, scale = torch.randn(2, 4, 6, 6).double(), torch.randn(1, 4, 6, 6).double()
    a, b = torch.randn(2, 3, 5).double(), torch.randn(2, 7, 5).double().mT
    w, dy = torch.randn(3, 4, 3, 3).double(), torch.randn(2, 3, 4, 4).double()
    cases = [
        (lambda g, a, b: g.matmul(a, b), [a, b], a @ b),
        (lambda g, x: g.pointwise("clamp", x, low=-1, high=0.5), [x], x.clamp(-1, 0.5)),
        (lambda g, x: g.reduce("sum", x, [1, 4, 1, 1]), [x], x.sum((0, 2, 3), keepdim=True)),
        (lambda g, x: g.pool("max", x, 2), [x], F.max_pool2d(x, 2)),
        (
            lambda g, x, s: g.norm("rms", x, s),
            [x, scale],
            F.rms_norm(x, x.shape[1:], scale[0], 1e-5),
        ),
        (lambda g, dy, w: g.conv_dgrad(dy, w, x.shape), [dy, w], F.conv_transpose2d(dy, w)),
        (
            lambda g, x, dy: g.conv_wgrad(x, dy, w.shape),
            [x, dy],
            torch.nn.grad.conv2d_weight(x, w.shape, dy),
        ),
    ]
    for build, arrays, expected in cases:
        torch.testing.assert_close(reference(build, *arrays)[0], expected)


def test_attention_takes_a_mask_and_a_function_of_its_scores():
    q, k, v = torch.randn(3, 1, 2, 16, 8).half()

    def build(graph, *qkv):
        return graph.attention(*qkv, mask="causal", change=lambda inner, s: inner.tanh(s))

    scores = (q.double() @ k.double().mT / 8**0.5).tanh() + torch.full((16, 16), -torch.inf).triu(1)
    torch.testing.assert_close(
        reference(build, q, k, v)[0], scores.softmax(-1) @ v.double(), atol=1e-6, rtol=0
    )


def test_a_mistake_names_its_tensor_and_leaves_the_graph_as_it_was():
    image, filters = operands()
    graph, x, w, y = convolution(image, filters)
    with pytest.raises(ValueError, match="w is not given"):
        graph.reference({x: image})
    with pytest.raises(ValueError, match=r"w has the shape \[2, 16, 9, 9\]"):
        graph.reference({x: image, w: image})
    with pytest.raises(TypeError, match="w cannot be read"):
        graph.reference({x: image, w: [1, 2]})
    freed = filters.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="w has no memory"):
        graph.reference({x: image, w: freed})
    with pytest.raises(ValueError, match="bias has the strides"):
        graph.tensor_like(torch.ones(1).expand(4, 4), name="bias")
    with pytest.raises(ValueError, match="another graph"):
        cs.Graph().relu(x)
    with pytest.raises(ValueError, match="Matmul"):
        graph.matmul(x, w)
    with pytest.raises(ValueError, match="expected one of `add`"):
        graph.pointwise("rellu", x)
    with pytest.raises(cs.CudnnError, match="device profile"):
        graph.plan("h100").execute({})
    assert graph.reference({"x": image, "w": filters})["y"].shape == (2, 8, 5, 5)


def test_a_negated_view_is_refused():
    with pytest.raises(TypeError, match="x .* negated view"):
        cs.Graph().tensor_like(torch.ones(2, 2, 2, dtype=torch.cfloat).conj().imag, name="x")


def test_attention_in_fp8_takes_its_scales_by_name():
    graph, qkv = cs.Graph(), torch.randn(3, 1, 2, 16, 64).to(torch.float8_e4m3fn)
    tokens = [graph.tensor_like(it) for it in qkv]
    o = graph.output(graph.attention(*tokens))
    scales = {"descale_q": 1, "descale_k": 1, "descale_v": 2, "scale_s": 4, "descale_s": 0.25}
    given = {name: torch.full([1] * 4, float(it)) for name, it in (scales | {"scale_o": 3}).items()}
    results = graph.reference(given | dict(zip(tokens, qkv, strict=True)))
    expected = 2 * torch.nn.functional.scaled_dot_product_attention(*qkv.double())
    torch.testing.assert_close(torch.from_numpy(results[o]), 3 * expected)
    assert results["amax_o"].item() == pytest.approx(expected.abs().max().item())
    assert graph.plan("h100").tag


def test_known_defects_are_avoided_unless_they_are_allowed():
    graph = cs.Graph()
    x, dy = graph.tensor([8, 32, 56, 56], "f32"), graph.tensor([8, 64, 28, 28], "f32")
    graph.output(graph.conv_wgrad(x, dy, [64, 32, 3, 3], post_pad=1, stride=2))

    def has_engine_1(**options):
        plans = graph.plans("h100", filter=cs.Filter(**options))
        return any("eng1" in plan.tag.split("_") for plan in plans)

    assert graph.defects(91900) == ["wgrad-uneven-padding"]
    assert has_engine_1(allow_defects=True) and not has_engine_1()


def test_a_saved_plan_loads_only_for_an_equal_graph(tmp_path):
    def graph_of(batch):
        graph = cs.Graph()
        x, w = graph.tensor([batch, 8, 9, 9], np.float32), graph.tensor([8, 8, 3, 3], torch.float32)
        graph.output(graph.conv_fprop(x, w))
        return graph

    plan = graph_of(2).plan("h100", filter=cs.Filter(avoid_compiling=True))
    plan.save(tmp_path / "plan")
    assert graph_of(2).load_plan(tmp_path / "plan", "h100").tag == plan.tag
    with pytest.raises((ValueError, cs.CudnnError), match="another problem"):
        graph_of(3).load_plan(tmp_path / "plan", "h100")


def test_a_picture_keeps_a_name_as_text():
    graph = cs.Graph()
    graph.output(graph.relu(graph.tensor([2, 3], "f32", name="<b>&")), name="y")
    assert "<b>&" in ElementTree.fromstring(graph._repr_svg_()).itertext()


def test_the_stub_has_each_method_and_each_has_a_docstring():
    stub = ast.parse(Path(cs.__file__).with_name("_native.pyi").read_text())
    graph = next(it for it in stub.body if getattr(it, "name", "") == "Graph")
    public = {name for name in vars(cs.Graph) if not name.startswith("_")}
    assert {method.name for method in graph.body} == public
    assert all(getattr(cs.Graph, name).__doc__ for name in public)


def test_it_needs_no_pytorch_and_takes_the_cudnn_that_pytorch_would(python):
    result = python("""
import sys, cudnn_samples as cs
graph = cs.Graph()
graph.output(graph.conv_fprop(graph.tensor([1, 8, 9, 9], "f32"), graph.tensor([8, 8, 3, 3], "f32")))
graph.plan("h100")
assert "torch" not in sys.modules
import torch
torch.backends.cudnn.version()
assert len({line.split()[-1] for line in open("/proc/self/maps") if "libcudnn_graph" in line}) == 1
""")
    assert result.returncode == 0, result.stderr


def test_the_tools_lie_beside_python_and_find_its_cudnn():
    lesson = Path(sys.executable).with_name("run_from_heuristics")
    report = subprocess.check_output([lesson, "--device", "h100", "--json"], env={}, text=True)
    assert f'"cudnn_version":{torch.backends.cudnn.version()}' in report


@pytest.mark.parametrize("dtype", [torch.half, torch.float])
def test_channels_first_a_relu_fuses_through_a_bias_of_zeros(gpu, dtype):
    assert convolution(*operands("cuda", dtype, torch.contiguous_format))[0].plan().verify()


def test_a_plan_runs_on_the_callers_stream_and_in_its_cuda_graph(gpu, tmp_path):
    image, filters = operands("cuda")
    graph, x, w, y = convolution(image, filters)
    plan = graph.autotune(cache=tmp_path / "cache")
    assert plan.verify() and plan.time_us > 0
    result = torch.empty(
        graph.shape(y), device="cuda", dtype=torch.half, memory_format=torch.channels_last
    )
    tensors, stream, recording = (
        {x: image, w: filters, y: result},
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        plan.execute(tensors)
    with torch.cuda.graph(recording, stream=stream):
        plan.execute(tensors)
    image.neg_()
    recording.replay()
    np.testing.assert_allclose(result.cpu(), graph.reference(tensors)[y], atol=0.05)
    for wrong, error, message in [
        (image.float(), TypeError, "x is f32"),
        (image.cpu(), ValueError, "x is on the CPU"),
        (image[:1], ValueError, "x has the shape"),
        (image.contiguous(), ValueError, "x has the strides"),
    ]:
        with pytest.raises(error, match=message):
            plan.execute(tensors | {x: wrong})

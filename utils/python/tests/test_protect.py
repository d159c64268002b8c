import json
import os

import pytest
import torch
from cudnn_samples.torch.attention import Attention
from cudnn_samples.torch.convolution import Convolution
from cudnn_samples.torch.hooks import Invocation
from cudnn_samples.torch.protecting import _without_cudnn

PROTECT = "import cudnn_samples.torch\ncudnn_samples.torch.protect()\n"
BOTH_FAULTS = """
import torch
torch.backends.cudnn.benchmark = True
to = dict(device="cuda", dtype=torch.half, memory_format=torch.channels_last)
layer = torch.nn.Conv2d(64, 128, 16, stride=16).to(**to)
y = layer(torch.randn(4, 64, 128, 128).to(**to))
y.backward(torch.randn_like(y))
q, k, v = torch.randn(3, 2, 4, 704, 64, device="cuda", dtype=torch.bfloat16).clone()
q[..., 0], k[..., 0] = 32, -32
qkv = [it.detach().requires_grad_() for it in (q, k, v)]
o = torch.nn.functional.scaled_dot_product_attention(*qkv)
o.backward(torch.randn_like(o))
"""


@pytest.mark.parametrize("stride, defects", [(8, []), (16, ["wgrad-long-stride"])])
def test_a_convolution_meets_its_defects(stride, defects):
    y, x, w = torch.empty(1, 8, 32 // stride), torch.empty(1, 8, 32), torch.empty(8, 8, stride)
    for data, dy, is_transposed in [(x, y, False), (y, x, True)]:
        args = (dy, data, w, None, [stride], [0], [1], is_transposed, [0], 1, [True, True, False])
        problem = Convolution(Invocation("convolution_backward", args, {}).named())
        assert problem.defects(problem.results) == defects


@pytest.mark.parametrize(
    "queries, keys, dropout, is_causal, defects",
    [
        (704, 704, 0.0, False, ["attention-dq-nan"]),
        (704, 704, 0.0, True, []),
        (512, 512, 0.0, False, []),
        (512, 512, 0.25, False, ["attention-dropout-shared-masks"]),
        (1, 512, 0.25, False, ["attention-one-query-dropout-faults", "attention-one-query-nan"]),
    ],
)
def test_attention_meets_its_defects(queries, keys, dropout, is_causal, defects):
    q, k = (torch.empty(2, length, 4, 64).bfloat16().transpose(1, 2) for length in (queries, keys))
    call = Invocation("scaled_dot_product_attention", (q, k, k, None, dropout, is_causal), {})
    assert Attention(call.named()).defects(["output", "query gradient"]) == defects


def test_the_users_own_errata_are_kept(python, tmp_path):
    own = {"rule_id": "mine", "operation": "ConvFwd", "engine": 5}
    (tmp_path / "own.json").write_text(json.dumps({"version": 1, "rules": [own]}), "utf-8-sig")
    show = "import os\nprint(open(os.environ['CUDNN_ERRATA_JSON_FILE']).read())"
    result = python(PROTECT * 2 + show, env=os.environ | {"CUDNN_ERRATA_JSON_FILE": "own.json"})
    first, *ours = json.loads(result.stdout)["rules"]
    blocked = [(rule["operation"], rule["engine"]) for rule in ours]
    assert first == own and blocked == [("ConvBwdData", 78), ("ConvBwdFilter", 70)]


def test_it_raises_once_cudnn_has_loaded_its_engines(python):
    plan = """
import cudnn_samples as cs
graph = cs.Graph()
graph.output(graph.conv_fprop(graph.tensor([1, 8, 9, 9], "f32"), graph.tensor([8, 8, 3, 3], "f32")))
graph.plan("h100")
"""
    assert "too late" in python(plan + PROTECT).stderr


def test_the_audit_finds_both_faults_and_protect_mends_them(gpu, python, tmp_path):
    if (torch.backends.cudnn.version(), torch.cuda.get_device_capability()) != (91900, (9, 0)):
        pytest.skip("both faults are known to show with cuDNN 9.19 on sm_90")

    def audited(source):
        result = python(source, "-m", "cudnn_samples.audit", "--json", "report.json")
        calls = json.loads((tmp_path / "report.json").read_text())["calls"]
        assert len(calls) == 4, result.stderr
        return result.returncode, [call["defect"] for call in calls if call["status"] != "passed"]

    assert audited(BOTH_FAULTS) == (1, ["wgrad-long-stride", "attention-dq-nan"])
    assert audited(PROTECT + BOTH_FAULTS) == (0, [])


def test_it_does_not_start_cuda(gpu, python):
    assert python(PROTECT + "import torch\nassert not torch.cuda.is_initialized()").returncode == 0


def test_a_rerouted_convolution_keeps_the_layout_that_cudnn_gives():
    x = torch.randn(1, 6, 5, 5).to(memory_format=torch.channels_last)
    args = (x, torch.randn(6, 2, 1, 1), None, [1], [0], [1], False, [0], 3)
    y = _without_cudnn(Invocation("convolution", args, {}), lambda: x.contiguous())
    assert y.stride() == x.stride() and torch.backends.cudnn.enabled

import contextlib
import subprocess
import sys

import pytest
import torch


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def plant():
    """Makes an operator's CPU kernel spoil one of its results."""

    @contextlib.contextmanager
    def planted(op, index, spoil):
        kernel = torch.library.get_kernel(f"aten::{op}", "CPU")

        def faulty(keys, *args, **kwargs):
            results = kernel.call_boxed(keys, *args, **kwargs)
            spoil(results if index is None else results[index])
            return results

        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl(op, faulty, "CPU", with_keyset=True)
            yield

    return planted


@pytest.fixture
def python(tmp_path):
    """Runs a script in a new process. `before` goes between `python` and the script."""

    def run(source, *before, after=(), env=None):
        (tmp_path / "train.py").write_text(source)
        command = [sys.executable, *before, "train.py", *after]
        return subprocess.run(command, cwd=tmp_path, env=env, text=True, capture_output=True)

    return run

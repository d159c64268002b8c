"""The wheel's build backend. Maturin builds the module, and this adds the tools and the lessons."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin

PROGRAMS = Path("utils/python/data/scripts")


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    """`pip install . -C profile=dev` builds Cargo's quicker profile."""
    profile = ["--profile", (config_settings or {}).get("profile", "release")]
    if not shutil.which("cargo"):
        raise SystemExit("Building cudnn-samples needs Rust 1.89 or later: see https://rustup.rs")
    messages = subprocess.check_output(
        ["cargo", "build", "--locked", "--bins", "--message-format=json-render-diagnostics"]
        + profile
    )
    shutil.rmtree(PROGRAMS, ignore_errors=True)
    PROGRAMS.mkdir(parents=True)
    for message in map(json.loads, messages.splitlines()):
        if program := message.get("executable"):
            subprocess.check_call(["strip", "-o", PROGRAMS / Path(program).name, program])
    return maturin.build_wheel(wheel_directory, {"build-args": profile}, metadata_directory)

"""Runs an unchanged PyTorch script, and checks its convolutions, attention and batch norms in f64.

It exits with 1 if a result is wrong, and otherwise as the script does.
"""

import argparse
import atexit
import contextlib
import dataclasses
import json
import multiprocessing
import os
import runpy
import shutil
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .torch import Call


class Journal:
    """Audits this process and those that it starts. Each writes what it finds to one folder."""

    def __init__(self, folder: str) -> None:
        from .torch import Audit

        self.folder = folder
        Audit(self.write).__enter__()
        # A spawned process gets a pickled copy of these settings, and so comes here too.
        multiprocessing.current_process()._config["audit"] = self  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[object, ...]:
        # Under its own name, since this module runs as `__main__`.
        from .audit import Journal

        return Journal, (self.folder,)

    def write(self, place: int, call: "Call") -> None:
        if call.status == "incorrect":
            print(
                f"audit: {call.where()} is incorrect; the report follows at the end.",
                file=sys.stderr,
            )
        entry = Path(self.folder, f"{os.getpid():010}-{place:010}")
        # A daemon may run on after the report is written and the folder gone.
        with contextlib.suppress(FileNotFoundError):
            entry.with_suffix(".part").write_text(json.dumps(dataclasses.asdict(call)))
            entry.with_suffix(".part").replace(entry.with_suffix(".json"))


def _run(script: Path, arguments: list[str]) -> int:
    sys.argv, sys.path[0] = [str(script), *arguments], str(script.resolve().parent)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as exit:
        if not isinstance(exit.code, int | None):
            print(exit.code, file=sys.stderr)
        return exit.code or 0 if isinstance(exit.code, int | None) else 1
    except KeyboardInterrupt:
        return 130
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m cudnn_samples.audit", description=__doc__)
    parser.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help="also write the report here; rank N above 0 writes FILE with .rankN before its suffix",
    )
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    args = parser.parse_args()
    rank, file = os.environ.get("RANK", "0"), args.json and args.json.absolute()
    if file and rank != "0":
        file = file.with_suffix(f".rank{rank}{file.suffix}")
    if not args.script.exists():
        parser.error(f"there is no script {args.script}")
    if file and (file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK)):
        parser.error(f"{file} cannot be written")
    if file and file.exists() and file.samefile(args.script):
        parser.error("--json names the script itself")
    try:
        from .torch import Call, auditing, report
    except ModuleNotFoundError as error:
        parser.exit(3, f"The audit needs PyTorch: {error}\n")

    # argparse drops a `--` that comes straight after the script.
    start = len(sys.argv) - len(args.arguments)
    arguments = sys.argv[start - (sys.argv[start - 1] == "--") :]
    folder = tempfile.mkdtemp(prefix="cudnn-audit-")
    Journal(folder)
    code = _run(args.script, arguments)
    # The script is over only when its threads, child processes and exit handlers are.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    calls = [Call(**json.loads(entry.read_text())) for entry in sorted(Path(folder).glob("*.json"))]
    shutil.rmtree(folder, ignore_errors=True)
    print(report.summary(calls, auditing.has_compiled()), file=sys.stderr)
    if file:
        file.write_text(report.to_json(calls))
    return 1 if any(call.status == "incorrect" for call in calls) else code


if __name__ == "__main__":
    sys.exit(main())

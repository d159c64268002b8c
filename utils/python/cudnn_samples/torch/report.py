"""What an audit found, as text and as JSON."""

import json
import math
import textwrap
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Literal

from .._native import known_defects

STATUSES = ["passed", "incorrect", "skipped"]
PROTECT = "Call cudnn_samples.torch.protect() at the top of the script."


@dataclass
class Call:
    """One distinct call. docs/pytorch.md explains each field."""

    op: str
    module: str | None
    device: str
    status: Literal["passed", "incorrect", "skipped"] = "skipped"
    result: str | None = None
    rel_error: float | None = None
    defect: str | None = None
    risks: list[str] = field(default_factory=list)
    command: str | None = None
    reason: str | None = None

    def __post_init__(self) -> None:
        self.op = self.op.lstrip("_")

    def where(self) -> str:
        return f"{self.op} in {self.module}" if self.module else self.op

    def alarm(self) -> str:
        lines = [f"Its {self.result} holds a NaN or an infinity, and should not."]
        if self.rel_error is not None and math.isfinite(self.rel_error):
            lines = [f"Its {self.result} is off by {100 * self.rel_error:.3g}%."]
        if self.defect:
            defect = known_defects()[self.defect]
            lines.append(f"This is cuDNN's known defect {self.defect}. {defect['description']}")
            lines.append(f"What to change: {PROTECT}")
        else:
            lines.append("No known defect of cuDNN's explains it.")
            if self.device.startswith("cuda"):
                lines.append(
                    "If the command below fails on this GPU and on no other, suspect the card."
                )
        text = [
            textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="  ") for line in lines
        ]
        return "\n".join(
            [
                f"INCORRECT: {self.where()}, on {self.device}",
                *text,
                f"  Without PyTorch: {self.command}",
            ]
        )


def summary(calls: list[Call], is_compiled: bool) -> str:
    lines = [call.alarm() for call in calls if call.status == "incorrect"]
    groups: dict[str, list[Call]] = {}
    for call in calls:
        if call.status == "skipped":
            groups.setdefault(f"Not checked, because {call.reason}", []).append(call)
        for risk in call.risks if call.status != "incorrect" else []:
            groups.setdefault(f"At risk from {risk}, on other values or in another run", []).append(
                call
            )
    for title, (first, *more) in groups.items():
        lines.append(f"{title}: {first.where()}" + f", and {len(more)} more" * bool(more) + ".")
    if any(call.risks and call.status != "incorrect" for call in calls):
        lines.append(f"To be safe: {PROTECT}")
    if is_compiled:
        lines.append(
            "Not checked: the kernels that torch.compile wrote itself, as for batch norms."
        )
    counts = Counter[str](call.status for call in calls)
    total = f"of {len(calls)} distinct calls, " + ", ".join(f"{counts[it]} {it}" for it in STATUSES)
    nothing = "nothing was checked, because no convolution, fused attention or batch norm ran"
    return "\n".join([*lines, f"audit: {total if calls else nothing}."])


def to_json(calls: list[Call]) -> str:
    rows = [asdict(call) for call in calls]
    for row in rows:
        # JSON has no number for the error of a NaN.
        if row["rel_error"] == math.inf:
            row["rel_error"] = None
    return json.dumps({"version": 1, "calls": rows}, indent=2) + "\n"

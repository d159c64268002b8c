#!/usr/bin/env python3
"""Time benchmarks/resnet50.txt in PyTorch's benchmark mode and with cudnn_profile, in one run.

    scripts/bench_pytorch.py --bin-dir target/release --tune 3
    scripts/bench_pytorch.py --bin-dir target/release --advise --problems benchmarks/models.txt
    scripts/bench_pytorch.py --bin-dir target/release --transformer

With --transformer it times attention, matmul, norms and a block in bf16, through their lessons.
They are checked side by side and timed in turn. A pattern after the flag picks some of them, and
--jobs says how many are in memory at once. Each takes several GB on the GPU and on the host.
With --advise our time is the best of the plans and the equivalent forms, conversions included.
Convolutions are f16 and channels last. Both sides use PyTorch's cuDNN, GPU 0 and random data. They
replay a CUDA graph of about 300 µs between CUDA events, rest every 15 ms, and take the median.
It needs a PyTorch with `CUDAGraph.raw_cuda_graph_exec`, such as 2.11.
The profiler's progress goes to stderr, and the table to stdout.
"""

import argparse
import ctypes
import json
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import torch
import transformer_benchmarks

Json = dict[str, Any]

SAMPLE_MICROS = 300.0
MAX_REPEATS = 16
SAMPLES = 30
# As in our own timer: work that has had this long gets no more samples, since its noise is small.
BUDGET_MICROS = 50_000.0
REST_SECONDS = 0.1
# As in our own timer: 40 ms of heavy work would reach the power limit, and lower the clock.
BURST_SECONDS, PAUSE_SECONDS = 0.015, 0.045


def graph_timer(work: Callable[[], object], repeats: int) -> Callable[[], float]:
    """Captures `repeats` calls. The function returned gives one sample, in µs for each call."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            work()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    driver, stream = ctypes.CDLL("libcuda.so.1"), torch.cuda.current_stream().cuda_stream

    # Through the driver, like ours, so that nothing but the graph lies between the events.
    def launch() -> None:
        handles = map(ctypes.c_void_p, (graph.raw_cuda_graph_exec(), stream))
        if status := driver.cuGraphLaunch(*handles):
            raise RuntimeError(f"cuGraphLaunch gave error {status}")

    def sample() -> float:
        launch()
        start.record()
        launch()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) * 1e3 / repeats

    return sample


def median_micros(work: Callable[[], object]) -> float:
    work()  # Benchmark mode searches during the first call.
    # A plain call would count Python's time, and leave too few repeats to hide a graph's launch.
    rough = graph_timer(work, 1)()
    if rough < SAMPLE_MICROS:
        rough = graph_timer(work, MAX_REPEATS)()
    sample = graph_timer(work, min(math.ceil(SAMPLE_MICROS / rough), MAX_REPEATS))
    time.sleep(REST_SECONDS)
    samples: list[float] = []
    rested = time.perf_counter()
    while len(samples) < SAMPLES and sum(samples) < BUDGET_MICROS:
        if time.perf_counter() - rested > BURST_SECONDS:
            time.sleep(PAUSE_SECONDS)
            rested = time.perf_counter()
        samples.append(sample())
    return statistics.median(samples)


def time_pytorch(problem: Json) -> float:
    x, w, dy = (
        torch.randn(problem[name], device="cuda", dtype=torch.float16).contiguous(
            memory_format=torch.channels_last
        )
        for name in ("input", "filter", "output")
    )
    geometry = [
        problem["stride"],
        problem["pad"],
        problem["dilation"],
        False,
        [0, 0],
        problem["groups"],
    ]
    if problem["op"] == "fprop":
        return median_micros(lambda: torch.ops.aten.convolution(x, w, None, *geometry))
    wanted = [problem["op"] == "dgrad", problem["op"] == "wgrad", False]
    return median_micros(
        lambda: torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, wanted)
    )


def pytorch_cudnn_folder() -> Path:
    torch.backends.cudnn.version()
    mapped = Path("/proc/self/maps").read_text().splitlines()
    return next(Path(line[line.index("/") :]).parent for line in mapped if "/libcudnn.so" in line)


def reports_in_turn(commands: list[list[str]]) -> Iterator[Json]:
    """Each lesson stops itself before its first timing. Once all have, they go on one by one."""
    started: list[tuple[subprocess.Popen[bytes], IO[bytes]]] = []
    huge_pages = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    environment = huge_pages | os.environ | {"CUDNN_SAMPLES_COMPANY": "stop"}
    try:
        for command in commands:
            output = tempfile.TemporaryFile()  # noqa: SIM115
            started.append((subprocess.Popen(command, stdout=output, env=environment), output))
        for lesson, _ in started:
            os.waitid(os.P_PID, lesson.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        for lesson, report in started:
            lesson.send_signal(signal.SIGCONT)
            lesson.wait()
            report.seek(0)
            yield json.load(report)
    finally:
        for lesson, _ in started:
            lesson.kill()


def compare_transformer(bin_dir: Path, only: str, jobs: int) -> int:
    print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}")
    print("| command | compared with | its µs | our µs | our speed |")
    print("| --- | --- | ---: | ---: | ---: |")
    flags = ["--dtype", "bf16", "--device", "0", "--json", "--cudnn", str(pytorch_cudnn_folder())]
    lines = list(filter(re.compile(only).search, transformer_benchmarks.COMMANDS))
    commands = [[str(bin_dir / lesson), *own, *flags] for lesson, *own in map(str.split, lines)]
    batches = (commands[first : first + jobs] for first in range(0, len(commands), jobs))
    reports = [report for batch in batches for report in reports_in_turn(batch)]
    failures = 0
    for line, report in zip(lines, reports, strict=True):
        lesson = line.split()[0]
        failures += report["status"] != "passed"
        if report["status"] == "passed":
            for peer, ours, work in transformer_benchmarks.PEERS[lesson](report["problem"], report):
                theirs = median_micros(work)
                print(
                    f"| `{line}` | {peer} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f}× |",
                    flush=True,
                )
    return 1 if failures else 0


def main() -> int:
    root = Path(__file__).resolve().parent.parent
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--bin-dir", type=Path, default=root / "target/release")
    parser.add_argument("--problems", type=Path, default=root / "benchmarks/resnet50.txt")
    parser.add_argument("--tune", default="3", metavar="SECONDS", help="0 for no tuning")
    parser.add_argument("--transformer", nargs="?", const=".", metavar="PATTERN")
    parser.add_argument("--jobs", type=int, help="[default: one for each 8 GB of the GPU]")
    args, passed_on = parser.parse_known_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    if args.transformer:
        jobs = args.jobs or torch.cuda.mem_get_info()[0] // 8_000_000_000
        return compare_transformer(args.bin_dir, args.transformer, max(jobs, 1))

    command = [args.bin_dir / "cudnn_profile", "--problems", args.problems, "--op", "all"]
    command += [] if args.tune == "0" else ["--tune", args.tune]
    command += ["--device", "0", "--no-cache", "--json"]
    command += ["--cudnn", pytorch_cudnn_folder(), *passed_on]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    timed = [result for result in report["results"] if result["time_us"]]
    if not timed:
        return 1

    torch.backends.cudnn.benchmark = True
    device, cudnn = report["environment"]["device"], torch.backends.cudnn.version()
    print(f"{device}, cuDNN {cudnn}, PyTorch {torch.__version__}")
    print("| layer | operation | PyTorch µs | first choice µs | best µs | over PyTorch | form |")
    print("| --- | --- | ---: | ---: | ---: | ---: | --- |")
    gains = []
    for result in timed:
        theirs, first = time_pytorch(result["problem"]), result["first_time_us"]
        forms = [(advice["with_conversion_us"], advice["form"]) for advice in result["advice"]]
        ours, form = min([(result["time_us"], "as given"), *forms])
        gains.append(theirs / ours)
        times = " | ".join(f"{micros:.1f}" for micros in (theirs, first or math.nan, ours))
        case = f"{result['name']} | {result['problem']['op']}"
        print(f"| {case} | {times} | {gains[-1]:.2f}× | {form} |", flush=True)
    mean, count = statistics.geometric_mean(gains), f"{len(gains)} of {len(report['problems'])}"
    print(f"{count} cases: geometric mean {mean:.3f}×, least {min(gains):.3f}×")
    return 0 if report["status"] == "passed" else 1


if __name__ == "__main__":
    sys.exit(main())

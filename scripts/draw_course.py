#!/usr/bin/env python3
"""Draws the course's pictures into a folder. Each follows its reader's light or dark theme."""

import argparse
import itertools
import math
from collections.abc import Callable
from html import escape
from pathlib import Path

STYLE = """
svg{--paper:#fff;--ink:#1f2328;--line:#8c959f;
--c0:#b6e3ff;--c1:#aceebb;--c2:#ffd8b5;--c3:#ecd8ff}
@media(prefers-color-scheme:dark){svg{--paper:#0d1117;--ink:#e6edf3;--line:#6e7681;
--c0:#174a7c;--c1:#1a5a2a;--c2:#7a3d12;--c3:#523583}}
text{font:13px sans-serif;fill:var(--ink)}rect{stroke:var(--line)}
"""

# The µs of each plan by its workspace in MiB, and whether it has tensor cores. An H100 with cuDNN
# 9.19 gave them for: run_from_cudnn_find --input 32,128,28,28 --filter 128,128,3,3 --pad 1
# --dtype f32 --layout nchw --avoid-compiling. Two plans that lie far outside are left out.
MEASURED = {
    (0.0, False): [224, 240, 245, 266, 270, 333, 385],
    (12.8, True): [61, 61, 62, 111],
    (25.1, True): [51, 55, 62, 63, 63, 66, 67, 72, 73, 73, 78, 86, 87, 96, 97, 104, 116, 137]
    + [163, 176, 195, 385],
    (25.3, True): [127],
    (26.6, True): [70],
    (31.1, True): [92],
    (41.1, True): [83],
}


class Picture:
    def __init__(self, width: int, height: int) -> None:
        self.size = f'width="{width}" height="{height}"'
        self.parts = [f'<rect {self.size} style="fill:var(--paper);stroke:none"/>']

    def text(self, x: float, y: float, words: str, anchor: str = "start") -> None:
        self.parts.append(
            f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(words)}</text>'
        )

    def box(
        self, x: float, y: float, size: tuple[int, int], colour: int | None, label: str = ""
    ) -> None:
        fill = "--paper" if colour is None else f"--c{colour % 4}"
        place = f'x="{x:g}" y="{y:g}" width="{size[0]}" height="{size[1]}"'
        self.parts.append(f'<rect {place} style="fill:var({fill})"/>')
        if label:
            self.text(x + size[0] / 2, y + size[1] / 2 + 4.5, label, "middle")

    def svg(self) -> str:
        head = f'<svg xmlns="http://www.w3.org/2000/svg" {self.size}><style>{STYLE}</style>'
        return "\n".join([head, *self.parts, "</svg>\n"])


def graph_to_kernel() -> Picture:
    picture = Picture(700, 312)
    stages = [
        ("graph", "What to compute: tensors and operations.", "the heuristics propose"),
        ("configs", "Ways to compute it: each is an engine and its knobs.", "you build one"),
        ("plan", "One way, ready to run. It knows its workspace.", "you bind memory"),
        ("variant pack", "The plan's buffers: one for each tensor.", "you execute it"),
        ("kernels", "The programs that run on the GPU.", ""),
    ]
    for index, (name, meaning, step) in enumerate(stages):
        y = 12 + 64 * index
        picture.box(12, y, (130, 32), 0 if index < 3 else 1, name)
        picture.text(156, y + 21, meaning)
        picture.text(72, y + 53, f"↓  {step}" if step else "")
    for index, words in enumerate(["needs no GPU", "needs a GPU"]):
        picture.box(560, 12 + 30 * index, (20, 20), index)
        picture.text(588, 27 + 30 * index, words)
    return picture


def layouts() -> Picture:
    picture, elements = Picture(700, 240), list(itertools.product(range(4), range(4)))
    picture.text(12, 22, "The order in memory of 4 channels (a to d) of 4 pixels (0 to 3)")
    orders: dict[str, Callable[[tuple[int, int]], tuple[int, ...]]] = {
        "NCHW, or channels first: each channel is a plane.": lambda it: it,
        "NHWC, or channels last: a pixel's channels lie together.": lambda it: it[::-1],
        "Vectors: channels lie together in groups. Here a group has 2, and in int8×32 it has 32.": (
            lambda it: (it[0] // 2, it[1], it[0] % 2)
        ),
    }
    for row, (title, order) in enumerate(orders.items()):
        picture.text(12, 54 + 66 * row, title)
        for place, (channel, pixel) in enumerate(sorted(elements, key=order)):
            picture.box(
                12 + 42 * place, 62 + 66 * row, (42, 30), channel, f"{'abcd'[channel]}{pixel}"
            )
    return picture


def geometry() -> Picture:
    picture, length, taps = Picture(700, 300), 7, 3
    cases = [
        ("plain", 0, 1, 1),
        ("padding 1", 1, 1, 1),
        ("stride 2", 0, 2, 1),
        ("dilation 2", 0, 1, 2),
    ]
    picture.text(
        12, 22, "A filter of 3 taps on 7 pixels. Each row shows the pixels that one result reads."
    )
    for column, (title, pad, stride, dilation) in enumerate(cases):
        left, count = (
            12 + 176 * column,
            (length + 2 * pad - (taps - 1) * dilation - 1) // stride + 1,
        )
        picture.text(left, 56, f"{title}: {count} results")
        for result, pixel in itertools.product(range(count), range(-pad, length + pad)):
            is_read = pixel in [result * stride - pad + tap * dilation for tap in range(taps)]
            is_padding = not 0 <= pixel < length
            colour = (2 if is_padding else 0) if is_read else None
            picture.box(
                left + 18 * (pixel + pad), 68 + 28 * result, (18, 20), colour, "0" * is_padding
            )
    picture.text(12, 286, "A 0 is padding: a pixel that is in no memory.")
    return picture


def masks() -> Picture:
    picture, queries, keys = Picture(700, 190), 5, 8
    rules: dict[str, Callable[[int, int], bool]] = {
        "causal": lambda query, key: key <= query,
        "bottom-right": lambda query, key: key <= query + keys - queries,
        "causal, window 3": lambda query, key: query - 3 < key <= query,
        "no mask, length 4": lambda query, key: max(query, key) < 4,
    }
    picture.text(
        12,
        22,
        "A row is a query and a column is a key. A filled square is a key that the query sees.",
    )
    for column, (title, sees) in enumerate(rules.items()):
        picture.text(12 + 174 * column, 58, title)
        for query, key in itertools.product(range(queries), range(keys)):
            colour = 0 if sees(query, key) else None
            picture.box(12 + 174 * column + 19 * key, 70 + 19 * query, (19, 19), colour)
    return picture


def paged_cache() -> Picture:
    picture, page_size = Picture(700, 230), 4
    sequences = [(10, [4, 0, 3]), (6, [1, 5])]
    picture.text(12, 22, "The page table lists each sequence's pages in order.")
    tokens = {}
    for row, (length, pages) in enumerate(sequences):
        picture.text(12, 53 + 36 * row, f"sequence {'AB'[row]}, of {length} tokens")
        for place, page in enumerate(pages):
            picture.box(190 + 70 * place, 34 + 36 * row, (70, 28), row, f"page {page}")
        for token in range(length):
            tokens[pages[token // page_size], token % page_size] = (row, f"{'AB'[row]}{token}")
    picture.text(12, 144, "The cache holds the tokens' keys and values, here 4 tokens to a page.")
    for page in range(6):
        picture.text(12 + 114 * page + 54, 208, f"page {page}", "middle")
        for place in range(page_size):
            picture.box(
                12 + 114 * page + 27 * place, 158, (27, 30), *tokens.get((page, place), (None, ""))
            )
    return picture


def time_and_workspace() -> Picture:
    picture = Picture(700, 330)
    picture.text(12, 22, "The plans of one f32 convolution in NCHW, on an H100. Lower is faster.")

    def place(mebibytes: float, micros: float) -> tuple[float, float]:
        return 110 + 12.5 * mebibytes, 262 - 70 * math.log2(micros / 50)

    for micros in (50, 100, 200, 400):
        picture.text(72, place(0, micros)[1] + 4, f"{micros} µs", "end")
    for mebibytes in range(0, 50, 10):
        picture.text(place(mebibytes, 50)[0], 294, f"{mebibytes} MiB", "middle")
    picture.text(360, 318, "workspace", "middle")
    for (workspace, has_tensor_cores), times in MEASURED.items():
        for x, y in (place(workspace, micros) for micros in times):
            picture.box(x - 5, y - 4, (10, 8), 0 if has_tensor_cores else 2)
    for row, (colour, words) in enumerate([(2, "no tensor cores"), (0, "tensor cores")]):
        picture.box(540, 52 + 24 * row, (10, 8), colour)
        picture.text(558, 61 + 24 * row, words)
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the course's own is docs/course/pictures")
    folder = parser.parse_args().folder
    for draw in (graph_to_kernel, layouts, geometry, masks, paged_cache, time_and_workspace):
        (folder / f"{draw.__name__}.svg").write_text(draw().svg(), "utf-8")


if __name__ == "__main__":
    main()

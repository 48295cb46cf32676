"""Turns samples into a table and curves."""

from __future__ import annotations

import math
from itertools import pairwise
from statistics import median

# By part, then row, then who. Times are seconds per operation, so lower is better everywhere.
Results = dict[str, dict[str, dict[str, list[float]]]]

HEADLINE_SIZES = ("8", "8192", "1048576")
COLOURS = ("#0b6e99", "#d9730d")
# The parts that go through all sizes, with the file and the title of each one's bandwidth.
CURVES = {
    "shm": ("bandwidth.svg", "on one host"),
    "tcp": ("bandwidth-tcp.svg", "on tcp"),
    "curves-verbs": ("bandwidth-verbs.svg", "on verbs"),
}


def show(row: str, value: float) -> str:
    work, _, size = row.split(",")[0].partition(":")
    if work in ("instructions", "allocations", "packets", "connections", "threads") or work.startswith("wake-ups"):
        return f"{value:.0f}" if value >= 100 else f"{value:.2f}"
    if work == "bytes":
        return f"{value / 2**20:.0f} MiB"
    if work in ("stream", "written", "few", "unregistered", "single", "osu_bw") and int(size) > 1024:
        return f"{int(size) / value / 1e6:.5g} MB/s"
    if work in ("stream", "puts", "gets", "adds", "osu_mbw_mr"):
        return f"{1 / value / 1e6:.3g} M/s"
    return f"{value * 1e6:.4g} µs" if value < 0.01 else f"{value * 1e3:.4g} ms"


def cell(row: str, values: list[float]) -> str:
    middle = median(values)
    spread = f" ±{(max(values) - min(values)) / 2 / middle:.0%}" if len(values) > 1 and middle else ""
    return show(row, middle) + spread


def table(results: Results) -> str:
    lines = ["| Part | Work | Measured | Peer | Cost ÷ peer's |", "|---|---|---|---|---|"]
    for part, rows in results.items():
        for row, samples in rows.items():
            work, _, size = row.partition(":")
            if part in CURVES and work in ("latency", "stream") and size not in HEADLINE_SIZES:
                continue
            (own, ours), *peers = samples.items()
            start = f"| {part} | {row} | {own} {cell(row, ours)} |"
            lines += [
                f"{start} {who} {cell(row, theirs)} | {median(ours) / (median(theirs) or math.nan):.2f} |"
                for who, theirs in peers
            ]
            lines += [] if peers else [f"{start} | |"]
    return "\n".join(lines)


def deepest_dip(rows: dict[str, dict[str, list[float]]], place: str) -> str:
    """Says where weft's bandwidth falls most from one size to the next."""
    times = {int(row.partition(":")[2]): median(rows[row]["weft"]) for row in rows if row.startswith("stream:")}
    steps = [(size / times[size] / (last / times[last]), last, size) for last, size in pairwise(sorted(times))]
    ratio, last, size = min(steps)
    return f"The worst step {place} is from {last} to {size} bytes, which get {ratio:.2f} of the bandwidth."


def curve(rows: dict[str, dict[str, list[float]]], work: str, title: str) -> str:
    """Draws one kind of work against message size, with both axes logarithmic."""
    points: dict[str, list[tuple[float, float]]] = {}
    for row, samples in rows.items():
        kind, _, size = row.partition(":")
        for who, values in samples.items() if kind == work else ():
            value = median(values) * 1e6 if work == "latency" else int(size) / median(values) / 1e6
            points.setdefault(who, []).append((math.log2(int(size)), math.log10(value)))
    heights = [height for line in points.values() for _, height in line]
    low, high = math.floor(min(heights)), math.ceil(max(heights))

    def place(bits: float, height: float) -> tuple[float, float]:
        return 64 + bits * 15, 250 - (height - low) / (high - low) * 210

    parts = ['<rect width="480" height="280" fill="white"/>', f'<text x="64" y="22" font-size="14">{title}</text>']
    for height in range(low, high + 1):
        x, y = place(0, height)
        parts.append(
            f'<path d="M{x} {y:.0f}h390" stroke="#ddd"/><text x="{x - 6}" y="{y + 4:.0f}" text-anchor="end">{10.0**height:g}</text>'
        )
    for bits, label in [(0, "1 B"), (5, "32 B"), (10, "1 KiB"), (15, "32 KiB"), (20, "1 MiB"), (26, "64 MiB")]:
        parts.append(f'<text x="{place(bits, low)[0]}" y="268" text-anchor="middle">{label}</text>')
    for index, (who, line) in enumerate(points.items()):
        path = " ".join("{:.1f},{:.1f}".format(*place(*point)) for point in line)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{COLOURS[index]}" stroke-width="2"/>')
        parts.append(f'<text x="76" y="{56 + 16 * index}" fill="{COLOURS[index]}">{who}</text>')
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="480" height="280" font-family="sans-serif" font-size="12">'
    return "\n".join([head, *parts, "</svg>\n"])

"""The driver behind scripts/bench. Each part runs in a copy of this program, in the place that it needs."""

from __future__ import annotations

import argparse
import json
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import computing
import gpu
import measure
import report
import under_mpi

PARTS = (
    "counts",
    "shm",
    "tcp",
    "mpi",
    "apps",
    "computing",
    "gpu",
    "verbs",
    "curves-verbs",
    "gpu-verbs",
    "computing-verbs",
    "cache",
    "peers",
    "guests",
    "loss",
    "paths",
)
HAS_RDMA = any(Path("/sys/class/infiniband").glob("*"))
ROOT = Path(__file__).resolve().parent.parent
# What --check allows, by part, row and column. Instructions depend a little on the compiler and the C library.
MOST_INSTRUCTIONS = {
    ("counts", "instructions:message", "small"): 1100,
    ("counts", "instructions:one unexpected", "weft"): 2580,
    ("counts", "instructions:posted", "small"): 2175,
    ("counts", "instructions:unexpected", "small"): 3135,
    ("verbs", "instructions", "weft"): 1800,
    ("verbs", "instructions:calling thread", "weft"): 1697,
    ("verbs", "instructions:datagram", "weft"): 5500,
}
# Of rxm in libfabric 2.6.
MOST_OF_RXM = 0.467
MOST_GROWTH = 1.5
MOST_OF_PLAIN = 1.15
MOST_ALLOCATIONS = 0.001


def samples(part: str, args: argparse.Namespace) -> Iterator[measure.Sample]:
    if "GUEST_ID" in os.environ:
        measure.RXM["FI_VERBS_IFACE"] = "rail0"
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if part == "peers":
        yield from measure.peers(1000)
        return
    if part == "counts":
        yield from measure.counts(min(100 if args.check else 1000, most // 12))
        return
    if part == "verbs":
        yield from measure.verbs_counts()
    if part == "shm":
        yield from measure.shared_memory()
    for repeat in range(0 if args.check else args.repeats):
        print(f"{part}: repeat {repeat + 1} of {args.repeats}", flush=True)
        if part.startswith("computing"):
            yield from computing.on_one_host() if part == "computing" else computing.on_verbs()
        elif part.startswith("gpu"):
            yield from gpu.gpu(["shm", "tcp"] if part == "gpu" else ["verbs"])
        elif part == "curves-verbs":
            yield from measure.verbs_curves(args.peer)
        elif part in ("mpi", "apps"):
            yield from getattr(under_mpi, part)()
        else:
            yield from measure.verbs(args.peer) if part == "verbs" else getattr(measure, part)()


def surroundings(part: str) -> list[str]:
    guest = [str(ROOT / "scripts/guest"), "--timeout", "3600"]
    if part == "paths":
        return [*guest, "--pair", "--rails", "2"]
    if part in ("guests", "loss"):
        return [*guest, "--pair"]
    if part.endswith("verbs") or part in ("cache", "peers"):
        return [] if HAS_RDMA else guest
    return ["bash", "-c", 'source "$0" && isolated "$@"', str(ROOT / "scripts/lib/common.sh")]


def collect(part: str, results: report.Results) -> None:
    words = [*surroundings(part), sys.executable, "-B", __file__, *sys.argv[1:], "--inside", part]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout or ():
            if line.startswith('["'):
                row, who, value = json.loads(line)
                results.setdefault(part, {}).setdefault(row, {}).setdefault(who, []).append(value)
            else:
                print(line, end="", file=sys.stderr)
    if child.returncode:
        sys.exit(f"bench: the {part} part failed; see the messages above")


def excesses(results: report.Results) -> Iterator[str]:
    counts, verbs = results["counts"], results["verbs"]
    for (part, row, who), most in MOST_INSTRUCTIONS.items():
        if (count := results[part][row][who][0]) > most:
            yield f"{part}, {row}: {count:.0f} is over the limit of {most}"
    callers = verbs["instructions:calling thread"]
    if measure.MPICH and callers["weft"][0] > MOST_OF_RXM * callers["rxm"][0]:
        yield f"a message on verbs takes over {MOST_OF_RXM} of rxm's instructions"
    if max(counts["allocations"]["weft"] + verbs["allocations"]["weft"]) > MOST_ALLOCATIONS:
        yield "a small message allocates"
    if verbs["packets"]["weft"][0] < 1:
        yield "the messages did not cross the RDMA device"
    for row, values in counts.items():
        if "large" in values and values["large"][0] > MOST_GROWTH * values["small"][0]:
            yield f"{row} grows more than {MOST_GROWTH} times with scale"
        if "plain" in values and values["weft"][0] > MOST_OF_PLAIN * values["plain"][0]:
            yield f"{row} takes over {MOST_OF_PLAIN} times the instructions of a plain message"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench")
    parser.add_argument("parts", nargs="*", type=str.lower)
    parser.add_argument("--repeats", type=int, choices=range(1, 101), metavar="N", default=5)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--peer")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    if not set(args.parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if args.peer and not HAS_RDMA:
        parser.error("--peer needs an RDMA device on this host; leave it out to measure soft-RoCE in a guest")
    if args.inside:
        for sample in samples(args.inside, args):
            print(json.dumps(sample), flush=True)
        return

    results: report.Results = {}
    for part in ["counts", "verbs"] if args.check else args.parts or PARTS:
        if part == "mpi" and not measure.MPICH:
            print("skipping mpi: it needs micromamba", file=sys.stderr)
        else:
            print(f"measuring {part}", file=sys.stderr)
            collect(part, results)
    print(report.table(results))
    if args.check:
        sys.exit("\n".join(excesses(results)) or None)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "results.json").write_text(json.dumps({"weft_bench": 1, "results": results}, indent=1))
    if "shm" in results:
        (args.out / "latency.svg").write_text(report.curve(results["shm"], "latency", "Latency on one host, µs"))
    for part, (file, place) in report.CURVES.items():
        if part in results:
            (args.out / file).write_text(report.curve(results[part], "stream", f"Bandwidth {place}, MB/s"))
            print(report.deepest_dip(results[part], place))
    print(f"wrote {args.out}", file=sys.stderr)


if __name__ == "__main__":
    main()

"""Runs the benchmark programs. Each part yields samples: (row, who, value)."""

from __future__ import annotations

import json
import os
import re
import shlex
import socket
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import quantiles
from typing import NamedTuple

Sample = tuple[str, str, float]
Settings = dict[str, str]

PROGRAMS = Path(os.environ["WEFT_BENCH_PROGRAMS"])
MPICH = os.environ.get("WEFT_BENCH_MPICH")
OSU = Path(os.environ.get("WEFT_BENCH_OSU", ""))
PORT = "47611"
# The messages that counted.c sends before it counts.
WARM_UP = 601
# Other ways to pass a small message, which take the same path through weft.
VARIANTS = ("sockaddr", "counter", "readfrom", "untagged", "tsendmsg")
SIZES = sorted({size for bit in range(27) for size in (1 << bit, 3 << bit >> 1) if size <= 64 << 20})
CURVES = [f"{work}:{size}" for size in SIZES for work in ("latency", "stream")]
# rxm gets its collectives from the off_coll provider.
RXM: Settings = {"FI_PROVIDER": "verbs;ofi_rxm,off_coll", "FI_UNIVERSE_SIZE": "16"}
OFI: Settings = {"MPIR_CVAR_CH4_NETMOD": "ofi", "MPIR_CVAR_NOLOCAL": "1"}


def weft(link: str) -> Settings:
    return {"FI_PROVIDER": "weft", "FI_WEFT_LINKS": link}


def command(settings: Settings, *words: str | Path) -> list[str]:
    """A command line that carries its settings, so that it also works through ssh."""
    libraries = {"LD_LIBRARY_PATH": f"{OSU}:{MPICH}/lib"} if MPICH else {}
    everything = {"FI_PROVIDER_PATH": os.environ["FI_PROVIDER_PATH"], **libraries, **settings}
    return ["env", *(f"{name}={value}" for name, value in everything.items()), *map(str, words)]


def run(words: list[str]) -> str:
    return subprocess.run(words, check=True, text=True, stdout=subprocess.PIPE, timeout=1200).stdout


def between(peer: str | None, server: list[str], client: list[str]) -> str:
    """Runs the server on `peer` or here, and returns the client's output. Two guests both call this, and take one each."""
    if os.environ.get("GUEST_COUNT") == "2":
        if os.environ["GUEST_ID"] == "1":
            run(server)
            return ""
        time.sleep(3)
        return run(client)
    shell = ["ssh", "-n", "--", peer] if peer else ["sh", "-c"]
    with subprocess.Popen([*shell, f"echo && exec {shlex.join(server)} >/dev/null"], stdout=subprocess.PIPE) as other:
        # A login can take seconds, and perftest's client does not retry.
        if not (other.stdout and other.stdout.readline()):
            raise SystemExit(f"bench: cannot log in to {peer}; make `ssh {peer}` work first")
        time.sleep(3 if peer else 1.5)
        try:
            if other.poll():
                raise subprocess.CalledProcessError(other.returncode, server)
            return run(client)
        except subprocess.SubprocessError:
            other.kill()
            raise


def timed(who: str, settings: Settings, works: list[str], peer: str | None = None) -> Iterator[Sample]:
    program = command(settings, PROGRAMS / "timed")
    if peer:
        text = between(peer, [*program, "--listen", PORT, *works], [*program, "--connect", peer, PORT, *works])
    else:
        text = run([*program, *works])
    for line in text.splitlines():
        work, seconds = line.split()
        yield work, who, float(seconds)


def check_path(folder: Path, work: str, scale: int, operations: int, link: str) -> None:
    """Exits unless weft's own counters show that the messages went the way that the count is said to measure."""
    reports = [json.loads(file.read_text()) for file in folder.glob("*.json")]
    sent: Counter[str] = Counter()
    for report in reports:
        sent.update({name: traffic["messages_sent"] for name, traffic in report["links"].items()})
    # On verbs, the messages that earn the connection go by datagram.
    strays = sent.total() - sent[link] - (min(sent["datagram"], WARM_UP) if link == "verbs" else 0)
    if strays or sent[link] < (1 if work == "poll" else operations):
        raise SystemExit(f"bench: {work} should use {link}, but weft's counters say {dict(sent)}")
    waiting = sum(report["unexpected_messages"] for report in reports)
    if work == "unexpected" and waiting != scale:
        raise SystemExit(f"bench: {work} at a scale of {scale} left {waiting} unexpected messages")


def instructions_in(profile: Path) -> float:
    return int(re.findall(r"^totals: (\d+)", profile.read_text(), re.MULTILINE)[0])


class Count(NamedTuple):
    """For one operation. In a guest, the progress thread's share depends on the speed and the load of the host."""

    instructions: float
    of_caller: float
    allocations: float


def reporting_to(folder: str) -> Settings:
    """Only at close, since saves would be counted among the operations' instructions."""
    return {"FI_WEFT_STATS": folder, "FI_WEFT_STATS_INTERVAL": "no"}


def counted(settings: Settings, work: str, scale: int, rounds: int) -> Count:
    with tempfile.TemporaryDirectory() as folder:
        tool = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no", "--separate-threads=yes"]
        if work in ("message", "poll") and scale > 2:
            # Or else the caller's polls starve the thread that accepts all those connections.
            tool.append("--fair-sched=yes")
        words: list[str | Path] = [*tool, f"--callgrind-out-file={folder}/profile", PROGRAMS / "counted", work]
        text = run(command(settings | reporting_to(folder), *words, str(scale), str(rounds)))
        operations, allocations = map(int, text.split())
        total = sum(map(instructions_in, Path(folder).glob("profile*-[0-9]*")))
        if work == "datagram":
            # The progress thread takes over some rounds' work, so this is the round at the ninth decile.
            of_caller = rounds * quantiles(map(instructions_in, Path(folder).glob("profile.*-01")), n=10)[-1]
        else:
            of_caller = instructions_in(Path(folder, "profile-01"))
        if link := settings.get("FI_WEFT_LINKS"):
            check_path(Path(folder), work, scale, operations, "datagram" if work in ("datagram", "hub") else link)
    return Count(total / operations, of_caller / operations, allocations / operations)


def counts(peers: int) -> Iterator[Sample]:
    for work, small, large in [
        ("message", 2, peers),
        ("poll", 2, peers),
        ("posted", 10, 100_000),
        ("unexpected", 10, 100_000),
    ]:
        for who, scale in [("large", large), ("small", small)]:
            rounds = 100_000 // (scale if small == 10 else 1)
            instructions, _, allocations = counted(weft("shm"), work, scale, rounds)
            yield f"instructions:{work}", who, instructions
            if (work, who) == ("message", "small"):
                yield "allocations", "weft", allocations
                for variant in VARIANTS:
                    yield f"instructions:{variant}", "weft", counted(weft("shm"), variant, scale, rounds).instructions
                    yield f"instructions:{variant}", "plain", instructions
    yield "instructions:one unexpected", "weft", counted(weft("shm"), "unexpected", 1, 100_000).instructions


def shared_memory() -> Iterator[Sample]:
    """What 128 ranks hold after an all-to-all."""
    yield "bytes:128 ranks", "weft", float(run(command(weft("shm"), PROGRAMS / "exchange", "128", "2", "memory")))


def during(who: str, settings: Settings, size: int, peer: str | None = None) -> Iterator[Sample]:
    """A round trip's time during one long transfer, beside the transfer's."""
    works = [f"{work}:{size}" for work in ("during-put", "put", "during-send", "single")]
    for work, _, seconds in timed(who, settings, works, peer):
        is_round_trip, kind = work.startswith("during"), "put" if "put" in work else "send"
        yield f"round trip during a {kind}, {who}", "round trip" if is_round_trip else "transfer", seconds


def shm() -> Iterator[Sample]:
    works = ["match:8", *CURVES]
    works += [f"{work}:{size}" for size in (8, 1 << 20, 256 << 20) for work in ("put", "get")]
    yield from timed("weft", weft("shm"), works)
    yield from timed("shm", {"FI_PROVIDER": "shm"}, works)
    yield from during("shm", weft("shm"), 256 << 20)


def tcp() -> Iterator[Sample]:
    yield from timed("weft", weft("tcp"), CURVES)
    yield from timed("tcp", {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}, CURVES)
    yield from during("tcp", weft("tcp"), 256 << 20)


def mpiexec(settings: Settings, *words: str | Path) -> str:
    launcher = [
        f"{MPICH}/bin/mpiexec",
        "-launcher",
        "fork",
        "-hosts",
        "127.0.0.1",
        "-iface",
        "lo",
        "-bind-to",
        "hwthread",
    ]
    return run([*launcher, "-n", "2", *command(settings, *words)])


def packets() -> int:
    """What the RDMA ports have sent: soft-RoCE counts in one place, and NICs in another."""
    patterns = ["*/ports/*/hw_counters/sent_pkts", "*/ports/*/counters/port_xmit_packets"]
    return sum(int(file.read_text()) for pattern in patterns for file in Path("/sys/class/infiniband").glob(pattern))


def perftest(peer: str | None, name: str, size: int, rounds: int) -> list[float]:
    words = [name, "-R", "-F", "-p", PORT, "-s", str(size), "-n", str(rounds)]
    text = between(peer, words, [*words, peer or socket.gethostbyname(socket.gethostname())])
    return [float(word) for word in "".join(re.findall(rf"^ *{size} .*", text, re.MULTILINE)).split()]


def by_datagram(work: str, scale: int, rounds: int) -> Count:
    # valgrind has no userfaultfd, and warns if the registration cache asks for one.
    settings = weft("verbs") | {"FI_WEFT_MAX_CONNS": "2", "FI_WEFT_MR_CACHE": "0", "FI_WEFT_IMITATE": "busy"}
    return counted(settings, work, scale, rounds)


def peers(most: int) -> Iterator[Sample]:
    for who, scale in [("large", most), ("small", 2)]:
        _, of_caller, allocations = by_datagram("hub", scale, 2000 // scale)
        yield "instructions:peers in turn", who, of_caller
        yield "allocations:peers in turn", who, allocations


def verbs_counts() -> Iterator[Sample]:
    for who, settings in [("weft", weft("verbs")), ("rxm", RXM)]:
        before = packets()
        instructions, of_caller, allocations = counted(settings, "message", 2, 3000)
        yield "instructions", who, instructions
        yield "instructions:calling thread", who, of_caller
        yield "allocations", who, allocations
        yield "packets", who, (packets() - before) / (3000 + WARM_UP)
    yield "instructions:datagram", "weft", by_datagram("datagram", 2, 51).of_caller


def verbs(peer: str | None) -> Iterator[Sample]:
    one_sided = ["put:8", "puts:8", "get:8", "gets:8", "add:8", "adds:8", "put-with-data:8", "put-then-send:8"]
    # The long messages wait for the connection, so that the short ones after them do not time its set-up.
    works = ["first:8", "few:1048576", "stream:8", "latency:8", *one_sided]
    for who, settings in [("weft", weft("verbs")), ("rxm", RXM)]:
        yield from timed(who, settings, works, peer)
        yield from timed(who, settings, ["collective:0", "collective:64", "late:0", "late:64"], peer)
        if MPICH and not peer:
            before = packets()
            yield "partitioned", who, float(mpiexec(settings | OFI, PROGRAMS / "partitioned"))
            yield "packets:partitioned", who, packets() - before
            yield "partitioned, 64 KiB", who, float(mpiexec(settings | OFI, PROGRAMS / "partitioned", "32"))
    # Where userfaultfd is not allowed, each transfer is registered as with no cache.
    for who, cached in [("no cache", "no"), ("cache", "yes")]:
        yield from timed(who, weft("verbs") | {"FI_WEFT_MR_CACHE": cached}, ["unregistered:1048576"], peer)
    yield "latency:8", "ib_send_lat", perftest(peer, "ib_send_lat", 8, 1000)[5] / 1e6
    yield "few:1048576", "ib_read_bw", 1 / perftest(peer, "ib_read_bw", 1 << 20, 16)[3]


def verbs_curves(peer: str | None) -> Iterator[Sample]:
    for who, settings in [("weft", weft("verbs")), ("rxm", RXM)]:
        # The long messages wait for the connection.
        yield from timed(who, settings, ["few:1048576", *CURVES], peer)


def cache() -> Iterator[Sample]:
    """One rank that evicts a peer for each message, and then twelve ranks, all to all."""
    evicting = weft("verbs") | {"FI_WEFT_MAX_CONNS": "1", "FI_WEFT_DATAGRAMS": "0"}
    for who, rdma_cm in [("in datagrams", "no"), ("through rdma_cm", "yes")]:
        text = run(command(evicting | {"FI_WEFT_RDMA_CM": rdma_cm}, PROGRAMS / "exchange", "3", "100", "visits"))
        yield "evict and connect", who, float(text)
    capped = weft("verbs") | {"FI_WEFT_MAX_CONNS": "2"}
    for who, settings in [
        ("cap 2", capped),
        ("uncapped", weft("verbs")),
        ("cap 2, no datagrams", capped | {"FI_WEFT_DATAGRAMS": "0"}),
        ("rxd", RXM | {"FI_PROVIDER": "verbs;ofi_rxd"}),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            text = run(command(settings | reporting_to(folder), PROGRAMS / "exchange", "12", "3"))
            reports = [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]
        yield "all to all", who, float(text)
        if reports:
            yield "connections", who, sum(report["connections_opened"] for report in reports)


def shape(*disciplines: str) -> None:
    for rail, discipline in enumerate(disciplines):
        run(["tc", "qdisc", "replace", "dev", f"rail{rail}", "root", *discipline.split()])


def guests() -> Iterator[Sample]:
    """Between two guests: short operations, and then windows of messages over a path with a delay."""
    peer = os.environ["GUEST_PEER"]
    # The long messages wait for the connection.
    works = ["few:1048576", "latency:8", "stream:8", "puts:8", "gets:8", "adds:8", "put-with-data:8"]
    delayed = [f"stream:{size << 10}" for size in (4, 16, 64, 256)]
    for case, discipline, chosen in [
        ("", "pfifo limit 10000", works),
        (", 2 ms", "netem delay 1ms limit 10000", delayed),
    ]:
        shape(discipline)
        for who, settings in [("weft", weft("verbs")), ("rxm", RXM)]:
            yield from ((work + case, who, value) for work, _, value in timed(who, settings, chosen, peer))


def loss() -> Iterator[Sample]:
    """Round trips by datagram, of whose packets the first guest drops a few."""
    peer, trips = os.environ["GUEST_PEER"], 10000
    if os.environ["GUEST_ID"] == "0":
        shape("netem loss 0.5%")
    with tempfile.TemporaryDirectory() as folder:
        settings = weft("verbs") | reporting_to(folder) | {"FI_WEFT_MAX_CONNS": "1", "FI_WEFT_IMITATE": "busy"}
        program, work = command(settings, PROGRAMS / "lossy"), [str(trips), "rail0"]
        text = between(peer, [*program, "--listen", PORT, *work], [*program, "--connect", peer, PORT, *work])
        check_path(Path(folder), "loss", 2, trips, "datagram")
    if times := [(float(seconds), int(drops)) for seconds, drops in map(str.split, text.splitlines())]:
        for who, has_drops in [("with a loss", True), ("with none", False)]:
            _, middle, upper = quantiles(seconds for seconds, drops in times if bool(drops) == has_drops)
            yield "round trip, median", who, middle
            yield "round trip, upper quartile", who, upper


def paths() -> Iterator[Sample]:
    """One large message between two guests, over slow rails and over a long one."""
    peer, size = os.environ["GUEST_PEER"], 8 << 20
    fast, slow = (f"tbf rate {rate}mbit burst 64k limit 8m" for rate in (40, 10))
    one_rail = weft("verbs") | {"FI_WEFT_DEVICES": "rxe0"}

    def transfer(case: str, who: str, settings: Settings) -> Iterator[Sample]:
        return ((f"{work}, {case}", who, value) for work, _, value in timed(who, settings, [f"single:{size}"], peer))

    for case, second in [("equal rails", fast), ("one rail at a quarter", slow)]:
        shape(fast, second)
        yield from transfer(case, "both", weft("verbs"))
        yield from transfer(case, "the first", one_rail)
    shape("netem delay 10ms limit 10000")
    yield from transfer("20 ms round trip", "weft", one_rail)
    for mebibytes in perftest(peer, "ib_read_bw", size, 5)[3:4]:
        yield f"single:{size}, 20 ms round trip", "ib_read_bw", size / (mebibytes * 2**20)

"""The parts for programs that stop polling, and for threads. Each yields samples: (row, who, value)."""

from __future__ import annotations

from collections.abc import Iterator

from measure import MPICH, OFI, PROGRAMS, RXM, Sample, Settings, command, mpiexec, run, weft

SHM: Settings = {"FI_PROVIDER": "shm"}
TCP: Settings = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "WEFT_BENCH_NO_ATOMICS": "1"}
WAKE_UPS = [f"wake-ups {state}:8" for state in ("polling", "passing", "idle")]


def one_sided(settings: Settings) -> list[str]:
    kinds = ["put", "get"] + ["add"] * ("WEFT_BENCH_NO_ATOMICS" not in settings)
    return [f"{target} {kind}:8" for target in ("first", "seldom", "polled") for kind in kinds]


def stopping(link: str, stock: tuple[str, Settings], works: list[str]) -> Iterator[Sample]:
    for who, settings, more in [("weft", weft(link), WAKE_UPS), (*stock, [])]:
        text = run(command(settings, PROGRAMS / "computing", *works, *one_sided(settings), *more))
        for line in text.splitlines():
            work, value = line.rsplit(" ", 1)
            yield f"{work}, {link}", who, float(value)


def threads(link: str, stock: tuple[str, Settings]) -> Iterator[Sample]:
    """The cost of a message with two threads over that with one, so 0.5 is perfect."""
    for who, settings in [("weft", weft(link)), stock]:
        one, two = map(float, run(command(settings, PROGRAMS / "threads")).split())
        yield f"threads, {link}", who, two / one


def halo(link: str, stock: tuple[str, Settings], microseconds: int, steps: int) -> Iterator[Sample]:
    for size in (512, 16 << 10, 128 << 10) if MPICH else ():
        for who, settings in [("weft", weft(link)), stock]:
            text = mpiexec(settings | OFI, PROGRAMS / "halo", str(size), str(microseconds), str(steps))
            yield f"halo:{size}, {link}", who, float(text)


def on_one_host() -> Iterator[Sample]:
    for link, settings, works in [
        ("shm", SHM, ["4 sent:32768", "20 sent:8192"]),
        ("tcp", TCP, ["20 sent:8", "1 sent:1000000"]),
    ]:
        yield from stopping(link, (link, settings), [*works, "announced:1000000"])
        yield from threads(link, (link, settings))
        yield from halo(link, (link, settings), 1000, 400)


def on_verbs() -> Iterator[Sample]:
    yield from stopping("verbs", ("rxm", RXM), ["20 sent:8", "announced:1000000"])
    yield from halo("verbs", ("rxm", RXM), 20_000, 20)

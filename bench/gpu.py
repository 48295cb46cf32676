"""The part for device memory. It yields samples: (row, who, value)."""

from __future__ import annotations

import os
from collections.abc import Iterator

from measure import PROGRAMS, Sample, Settings, command, run, weft

IS_REAL = "WEFT_TEST_GPU" in os.environ
LIBRARY = "libcuda.so.1" if IS_REAL else str(PROGRAMS / "libcuda.so.1")
SIZE = (64 if IS_REAL else 16) << 20


def times(settings: Settings) -> dict[str, float]:
    text = run(command(settings, PROGRAMS / "gpu", LIBRARY, str(SIZE)))
    return {name: float(seconds) for name, seconds in map(str.split, text.splitlines())}


def gpu(links: list[str]) -> Iterator[Sample]:
    for link in links:
        staged = times(weft(link) | {"FI_HMEM_DISABLE_P2P": "1"})
        yield f"staged:{SIZE}, {link}", "weft", staged["message"]
        yield f"staged:{SIZE}, {link}", "link or copy", max(staged["link"], staged.get("pinned", 0))
    if IS_REAL and "shm" in links:
        mapped = times(weft("shm"))
        yield f"ipc:{SIZE}", "weft", mapped["message"]
        yield f"ipc:{SIZE}", "plain copy", mapped["within"]

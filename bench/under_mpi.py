"""The parts for MPI programs on one host, beside the libraries' own paths. Each yields samples: (row, who, value)."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from measure import OFI, OSU, PROGRAMS, Sample, Settings, mpiexec, run, weft

INPUTS = Path(__file__).resolve().parent.parent / "fabtests/apps"
MPICH_PATHS: dict[str, Settings] = {
    "weft": weft("shm") | OFI,
    "ofi shm": {"FI_PROVIDER": "shm"} | OFI,
    "ucx": {"MPIR_CVAR_CH4_NETMOD": "ucx", "MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "self,sm"},
    "built-in": {"MPIR_CVAR_CH4_NETMOD": "ucx", "UCX_TLS": "self,sm"},
}
OPEN_MPI_PATHS: dict[str, Settings] = {
    "weft": weft("shm")
    | {
        "OMPI_MCA_pml": "cm",
        "OMPI_MCA_mtl": "ofi",
        "OMPI_MCA_mtl_ofi_provider_include": "weft",
        "OMPI_MCA_btl": "self",
    },
    "Open MPI's own": {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader"},
}
WORKS = ["latency:8", "stream:8", "written:8192", "written:65536", "written:1048576"]
# One matrix of order 2,000, in blocks of 80, on a grid of 1 by 2. The other tests take their sizes from it.
HPCC_INPUT = "title title HPL.out 8 1 2000 1 80 0 1 1 2 16.0 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8 title 0 200 0 40"


def open_mpi(settings: Settings, *words: str | Path) -> str:
    """Returns what it writes to either output."""
    launcher = ["mpirun.openmpi", "--allow-run-as-root", "--mca", "oob_tcp_if_include", "lo", "--bind-to", "hwthread"]
    return subprocess.run(
        [*launcher, "--use-hwthread-cpus", "-n", "2", *words],
        env=os.environ | settings | {"OMP_NUM_THREADS": "1"},
        check=True,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=600,
    ).stdout


def lines_of(who: str, text: str) -> Iterator[Sample]:
    for work, seconds in re.findall(r"^(\w+:\d+) (\S+)$", text, re.MULTILINE):
        yield work, who, float(seconds)


def mpi() -> Iterator[Sample]:
    for name, size, rounds in [("osu_latency", 8, 100_000), ("osu_mbw_mr", 8, 10_000), ("osu_bw", 1 << 20, 20)]:
        for who, settings in MPICH_PATHS.items():
            text = mpiexec(settings, OSU / name, "-m", f"{size}:{size}", "-i", str(rounds))
            value = float(text.split()[-1])
            seconds = {"osu_latency": value / 1e6, "osu_mbw_mr": 1 / value}.get(name, size / value / 1e6)
            yield f"{name}:{size}", who, seconds
    for who, settings in OPEN_MPI_PATHS.items():
        yield from lines_of(who, open_mpi(settings, PROGRAMS / "ranks-openmpi", *WORKS))
    for who in ("weft", "ucx"):
        yield from lines_of(f"MPICH, {who}", mpiexec(MPICH_PATHS[who], PROGRAMS / "ranks", *WORKS))


def figure(pattern: str, text: str) -> float:
    return float(re.findall(pattern, text, re.MULTILINE)[-1])


def apps() -> Iterator[Sample]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("hpccinf.txt").write_text(HPCC_INPUT.replace(" ", "\n") + "\n")
        quiet = ["sh", "-c", '"$@" 2>log', "sh", "gmx"]
        run([*quiet, "genconf", "-f", "/usr/share/gromacs/top/spc216.gro", "-nbox", "2", "2", "2", "-o", "in.gro"])
        inputs = ["-f", f"{INPUTS}/water.mdp", "-p", f"{INPUTS}/water.top", "-c", "in.gro"]
        run([*quiet, "grompp", *inputs, "-o", "in.tpr", "-maxwarn", "2"])
        Path("in.lammps").write_text((INPUTS / "melt.lammps").read_text() + "run 2000\n")
        for who, settings in OPEN_MPI_PATHS.items():
            text = open_mpi(settings, "lmp", "-in", "in.lammps", "-log", "none")
            yield "LAMMPS", who, figure(r"^Loop time of (\S+)", text)
            text = open_mpi(settings, "gmx_mpi", "mdrun", "-s", "in.tpr", "-ntomp", "1", "-nsteps", "1000")
            yield "GROMACS", who, figure(r"Time: +\S+ +(\S+)", text)
            open_mpi(settings, "hpcc")
            text = Path("hpccoutf.txt").read_text()
            if not figure(r"^Success=(\d)", text):
                raise SystemExit(f"bench: hpcc's results are wrong with {who}")
            yield "RandomAccess, a million updates", who, 1e-3 / figure(r"^MPIRandomAccess_GUPs=(\S+)", text)
            yield "FFT, a billion operations", who, 1 / figure(r"^MPIFFT_Gflops=(\S+)", text)

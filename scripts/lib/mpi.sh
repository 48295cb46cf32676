# shellcheck shell=bash
# The launcher that makes Debian's Open MPI send everything through libfabric, on one host.

# shellcheck disable=SC2034  # read by the scripts that source this file
open_mpi=(mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1
  --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include weft --mca btl self --mca osc pt2pt)

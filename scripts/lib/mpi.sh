# shellcheck shell=bash
# Launchers that make an MPI library send everything through libfabric.

# Debian's Open MPI, on one host.
# shellcheck disable=SC2034  # read by the scripts that source this file
open_mpi=(mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1
  --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include weft --mca btl 'self,ofi' --mca osc rdma)

# Where MPICH starts the ranks, and what it adds to their environment.
mpich_hosts=(-launcher fork -hosts 127.0.0.1 -iface lo) mpich_env=()

# Has MPICH's ranks load the system's libfabric. MPICH 5 asks for version 1.19 unless told otherwise,
# and crashes when an older library refuses.
use_system_libfabric() {
  local library version
  library=$(gcc -print-file-name=libfabric.so.1) version=$(fi_info --version | sed -n 's/^libfabric api: //p')
  mpich_env=("LD_PRELOAD=$library" "MPIR_CVAR_CH4_OFI_MAJOR_VERSION=${version%.*}" "MPIR_CVAR_CH4_OFI_MINOR_VERSION=${version#*.}")
}

# osu_passes SECONDS RANKS BYTES PROGRAM [OPTION...]: an OSU benchmark validates each size up to BYTES, on MPICH.
osu_passes() {
  local output status=0 folder=${cache:?}/osu/run
  output=$(MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1 timeout "$1" "$cache/mpich/bin/mpiexec" "${mpich_hosts[@]}" -n "$2" \
    env "LD_LIBRARY_PATH=$folder:$cache/mpich/lib" "${mpich_env[@]}" "$folder/$4" -c -m "4:$3" -x 1 "${@:5}" 2>&1) || status=$?
  echo "$output"
  ((status == 0)) && grep -q "^$3 .*Pass" <<<"$output" && ! grep -qi fail <<<"$output"
}

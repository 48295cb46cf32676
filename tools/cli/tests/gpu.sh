#!/usr/bin/env bash
# doctor, ping, qualify and stats with device memory, on the stand-in for CUDA. With WEFT_TEST_FULL, also on soft-RoCE.
set -euo pipefail
# shellcheck source=tools/cli/tests/qualify.bash
source "$(dirname "$0")/qualify.bash"
built=${release%/*}/fabtests weft=$release/weft
if (($# == 0)); then
  need_packages jq iproute2
  unset "${!FI_@}" "${!SLURM_@}"
  export FI_PROVIDER_PATH=$release FI_WEFT_HMEM=yes
  isolated unshare --pid --fork --mount-proc "$(realpath "$0")" host
  [[ -z ${WEFT_TEST_FULL:-} ]] || "$root/scripts/guest" "$(realpath "$0")" guest
  exit
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
out=$work/result
qualify=("$weft" qualify --device --quick --output "$out" "${patient[@]}")

if [[ $1 == guest ]]; then
  export LD_LIBRARY_PATH=$built/cuda FI_WEFT_LINKS=verbs
  ends 0 "$weft" doctor
  has 'warning +gpu +verbs is staged, since CUDA exports no dmabuf'
  export LD_PRELOAD=$built/libstrict.so:libcuda.so.1 WEFT_STRICT=mlx5-roce,peer-memory
  ends 0 "$weft" doctor
  has 'ok +gpu +verbs goes straight to the NIC, by a peer-memory module'
  ends 0 "${qualify[@]}" --only data,break
  shown 'data on verbs connections' '.counters.events.device_direct_bytes > 0'
  exit
fi

export FI_WEFT_LINKS=shm,tcp
mkdir "$work/none" && echo damaged >"$work/none/libcuda.so.1"
export LD_LIBRARY_PATH=$work/none
ends 0 "$weft" doctor
has 'ok +gpu +not used: .*libcuda.so.1'
ends 1 "${qualify[@]}" --only data
has 'cannot allocate GPU memory: .*leave out --device'

export LD_LIBRARY_PATH=$built/cuda
ends 0 "$weft" doctor
has 'ok +gpu +shm goes by IPC handles'
has 'ok +gpu +tcp is staged'
ends 0 env FI_HMEM_DISABLE_P2P=Yes "$weft" doctor
has 'shm is staged, since FI_HMEM_DISABLE_P2P'

ends 0 "${qualify[@]}" --only data,kill
shown 'data on shm' '.counters.events.device_ipc_bytes > 0'
shown 'data on tcp' '.counters.events | .device_staged_bytes > 0 and .device_ipc_bytes == 0'

timeout 100 "$weft" ping --device --listen 127.0.0.1 >"$work/listener" 2>&1 &
until ss -Htln | grep -q :18520; do kill -0 $! && sleep 0.05; done
ends 0 "$weft" ping --device 127.0.0.1
has '^shm .* us .*B/s .* us$'
has '^tcp .* us .*B/s .* us$'
wait $!

echo '{"weft_stats":1,"name":"a","device_ipc_bytes":2048,"device_staged_bytes":5}' >"$work/report"
ends 0 "$weft" stats "$work/report"
has '^gpu +0 B straight to the NIC, 2.0 KiB by IPC, 5 B staged$'

#!/usr/bin/env bash
# weft qualify between two guests: it passes, and it names each fault that is put in its way.
# Usage: qualify-rdma.sh [DRIVER RAILS SCENARIO...]
set -euo pipefail
# shellcheck source=tools/cli/tests/qualify.bash
source "$(dirname "$0")/qualify.bash"
strict=${release%/*}/fabtests/libstrict.so
if [[ -z ${GUEST_ID:-} ]]; then
  need_packages jq make gcc
  make --silent --directory "$root/fabtests" OUT="${strict%/*}" "$strict"
  unset "${!FI_@}"
  export FI_PROVIDER_PATH=$release
  guests() { "$root/scripts/guest" --pair --driver "$1" --rails "$2" "$(realpath "$0")" "${@:3}"; }
  if (($#)); then
    guests "$@"
  else
    guests rxe 2 passes corruption cable mtu memlock
    if [[ -n ${WEFT_TEST_FULL:-} ]]; then
      guests rxe 1 passes_in_full
      guests rxe 2 every_link job_keys silent_cable slow_rail efa usual_memlock
      guests siw 1 passes
    fi
  fi
  exit
fi

out=$GUEST_SHARED/result
strict=${FI_PROVIDER_PATH%/*}/fabtests/libstrict.so
# libfabric's verbs provider reads this file in each process, which takes a guest most of a second.
mount --bind /dev/null /proc/kallsyms

# run STATUS [PREFIX...] -- [FLAG...]: both guests call it. It succeeds in the one that has the results.
run() {
  local status=$1 command=() word
  for word in "${@:2}"; do
    [[ $word == -- ]] || { command+=("$word") && continue; }
    command+=("$FI_PROVIDER_PATH/weft" qualify --rank "$GUEST_ID" --size 2 --first guest0 --output "$out")
  done
  ends $((GUEST_ID == 0 ? status : 0)) "${command[@]}"
  ((GUEST_ID == 0))
}
on_second() { ((GUEST_ID == 0)) || "$@"; }
packets() {
  if [[ -e /sys/class/infiniband/siw0 ]]; then
    nstat -asz TcpOutSegs
  else
    rdma statistic show link rxe0/1 | grep -oE ' sent_pkts [0-9]+'
  fi
}

check_pass() {
  echo "$said"
  has '^PASS: '
  holds 'all(.experiments[]; .status == "passed" or .carrier == "rxm")'
  shown 'data on verbs connections' '(.counters.links | keys) == ["verbs"] and .counters.links.verbs.direct_bytes > 0'
  shown 'data on verbs rendezvous by write' '.counters.links.verbs.direct_bytes > 0'
  if [[ ! -e /sys/class/infiniband/siw0 ]]; then
    shown 'data on verbs datagrams' '.counters.links.datagram.bytes_sent > 1e6'
    shown 'evict on verbs' '.counters.events.connections_evicted > 0 and .counters.links.datagram.messages_sent > 0'
  fi
  shown 'evict on verbs connections' '.counters.events.connections_evicted > 0'
  shown 'break on verbs connections' '.counters.events.connections_broken > 0'
  shown 'kill on verbs' '.death != null'
  shown 'speed on verbs' '.pinned_bytes > 0 and .counters.peak_pinned_bytes > 0'
  [[ -z ${WEFT_TEST_FULL:-} ]] || shown 'speed on verbs;ofi_rxm' '.pinned_bytes > 0 and .counters.links == {}'
}

passes() {
  local before device=rxe0
  [[ -e /sys/class/infiniband/$device ]] || device=siw0
  before=$(packets)
  run 0 env FI_WEFT_LINKS=verbs FI_WEFT_DEVICES="$device" -- --quick "${patient[@]}" || return 0
  check_pass
  [[ $(packets) != "$before" ]] || die "the kernel counted no packets"
}

passes_in_full() {
  run 0 env FI_WEFT_LINKS=verbs -- "${patient[@]}" --time-limit 690 || return 0
  check_pass
}

every_link() {
  run 0 -- --quick --only reach,data "${patient[@]}" || return 0
  shown "data on a job's own choice" '.counters.links | has("tcp") | not'
  shown 'reach on verbs rail 2' '.rails == ["rxe1:1", "rxe1:1"]'
  shown 'reach on tcp' true
}

efa() {
  run 0 env FI_WEFT_LINKS=verbs WEFT_STRICT=efa LD_PRELOAD="$strict" -- --quick "${patient[@]}" || return 0
  shown "data on a job's own choice" '(.counters.links | keys) == ["datagram"]'
}

corruption() {
  local options=mlx5-roce
  ((GUEST_ID == 0)) || options+=,corrupt
  run 1 env FI_WEFT_LINKS=verbs FI_WEFT_DEVICES=rxe0 WEFT_STRICT=$options LD_PRELOAD="$strict" -- \
    --quick --only break "${patient[@]}" || return 0
  fails_with 'break on verbs connections' guest0,guest1 'data was corrupted.*guest1 says.* 1 byte arrived changed' 'run no jobs'
}

cable() {
  on_second ip link set rail1 down
  if run 1 env FI_WEFT_LINKS=verbs -- "${patient[@]}"; then
    fails_with cable guest1 'port rxe1:1 is down' 'check its cable'
  fi
  on_second ip link set rail1 up
}

# The ports stay up, as they do when the cable is between two switches.
silent_cable() {
  on_second tc qdisc add dev rail1 root netem loss 100%
  if run 1 env FI_WEFT_LINKS=verbs -- --quick --only reach --patience 30; then
    fails_with 'reach on verbs rail 2' guest0,guest1 'nothing gets through .guest0 rxe1:1 to guest1 rxe1:1' 'check the cable'
    shown 'reach on verbs rail 1' true
  fi
  on_second tc qdisc delete dev rail1 root
}

slow_rail() {
  tc qdisc add dev rail1 root tbf rate 4mbit burst 64k limit 8m
  if run 0 env FI_WEFT_LINKS=verbs -- --quick --only reach "${patient[@]}"; then
    holds 'any(.findings[]; .check == "slow rail" and (.cause | test("rxe1:1")))'
  fi
  tc qdisc delete dev rail1 root
}

mtu() {
  on_second ip link set rail0 mtu 1500
  if run 1 env FI_WEFT_LINKS=verbs FI_WEFT_DEVICES=rxe0 -- "${patient[@]}"; then
    fails_with MTU guest1 'MTU 1500 on guest1, but MTU 9000 on guest0' 'ip link set'
  fi
  on_second ip link set rail0 mtu 9000
}

job_keys() {
  run 1 env FI_WEFT_JOB_KEY="key of $GUEST_ID" -- "${patient[@]}" || return 0
  fails_with 'job key' guest1 'job key number 2 on guest1' 'same FI_WEFT_JOB_KEY'
}

memlock() {
  local limited=()
  ((GUEST_ID == 0)) || limited=(prlimit --memlock=65536 setpriv --bounding-set -ipc_lock)
  run 1 env FI_WEFT_LINKS=verbs,tcp FI_WEFT_DEVICES=rxe0 "${limited[@]}" -- "${patient[@]}" || return 0
  fails_with memory guest1 'locked memory is too low.*64 KiB' 'memlock unlimited'
}

# Debian's default for a user is too little for a large job, but enough for two.
usual_memlock() {
  run 0 env FI_WEFT_LINKS=verbs FI_WEFT_DEVICES=rxe0 prlimit --memlock=8388608 setpriv --bounding-set -ipc_lock -- \
    --quick --only data,evict,break,kill "${patient[@]}" || return 0
  holds 'any(.findings[]; .check == "memory" and .severity == "warning")'
}

for scenario; do
  SECONDS=0
  "$scenario"
  ((GUEST_ID == 1)) || echo "ok $scenario ($SECONDS s)"
done

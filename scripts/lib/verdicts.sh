# shellcheck shell=bash
# For the scripts that run programs on weft and print "ok NAME" or "FAIL NAME" for each.

work=$(mktemp -d) failed=0
trap 'rm -rf "$work"' EXIT

# verdict NAME COMMAND...: runs the command in a new folder, and shows its output only if it fails.
verdict() {
  SECONDS=0
  mkdir "$work/$1" && cd "$work/$1" || exit
  if "${@:2}" >output 2>&1 </dev/null; then
    echo "ok $1 ($SECONDS s)"
  else
    # Open MPI 5 ends its errors with a zero byte and no newline, which would hide the next line.
    tail -n 20 output | tr -d '\0' | awk '{ print "  " $0 }'
    echo "FAIL $1 ($SECONDS s)"
    failed=$((failed + 1))
  fi
}

# soft-iWARP has no counters of its own, and sends TCP segments.
packets() {
  [[ $1 == verbs ]] || return 0
  if [[ -e /sys/class/infiniband/siw0 ]]; then
    nstat -asz TcpOutSegs
  else
    rdma statistic show link rxe0/1 | grep -oE ' sent_pkts [0-9]+'
  fi
}

# counted LINK COUNTER: a report of the job that has just run has that counter above 0 for the link.
counted() {
  local label=$1
  [[ $1 != verbs ]] || label='(verbs|datagram)'
  [[ ${WEFT_STRICT:-} != efa ]] || label=datagram
  grep -qE "\"$label\":\{[^}]*\"$2\":[1-9]" stats/*.json || { echo "weft counted no $2 on $1" && false; }
}

# carried_by LINK COMMAND...: the command succeeds, and weft's counters, and on verbs the kernel's, show its messages.
carried_by() {
  local before
  before=$(packets "$1")
  FI_WEFT_STATS=$PWD/stats "${@:2}" && counted "$1" messages_sent || return
  [[ $1 != verbs || $(packets "$1") != "$before" ]] || { echo "the kernel counted no packets" && false; }
}

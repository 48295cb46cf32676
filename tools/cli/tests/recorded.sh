#!/usr/bin/env bash
# Records jobs at a cap of 2 on each link, and holds what weft replay makes of them against their own counters.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
source "$(dirname "$0")/../../../scripts/lib/common.sh"
star=${release%/*}/star weft=$release/weft
if (($# == 0)); then
  need_packages iproute2
  gcc -O2 -Wall -Wextra -Werror -o "$star" "$root/tools/cli/tests/star.c" -lfabric
  unset "${!FI_@}"
  isolated timeout 90 "$0" host
  exec "$root/scripts/guest" --timeout 200 env CARGO_TARGET_DIR="${release%/*}" "$(realpath "$0")" guest
fi

export FI_PROVIDER_PATH=$release FI_PROVIDER=weft FI_WEFT_MAX_CONNS=2 FI_WEFT_POLICY=lru
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The first of them is the whole job's.
opened() { "$weft" "$@" --json | grep -Eo '"connections_opened":[0-9]+' | sed -n '1s/.*://p'; }

# compare LEAST WORDS ROUNDS LINKS...: the job opens at least LEAST connections, and its trace names the links WORDS.
compare() {
  local job real replayed words
  job=$(mktemp -dp "$work")
  FI_WEFT_STATS=$job FI_WEFT_TRACE=$job "$star" "${@:3}"
  real=$(opened stats "$job")
  replayed=$(opened replay "$job" --max-conns 2)
  echo "$2: the job opened $real connections, and its replay $replayed"
  ((real >= $1)) || die "the job should open at least $1"
  ((10 * replayed >= 9 * real && 10 * replayed <= 11 * real)) || die "they differ by over 10%"
  words=$(sed -s 1d "$job"/*.trace | cut -d ' ' -f 4 | sort -u | paste -sd ' ')
  [[ $words == "$2" ]] || die "the trace names '$words'"
}

if [[ $1 == host ]]; then
  FI_WEFT_LINKS=tcp compare 300 tcp 100 tcp tcp tcp tcp
  FI_WEFT_LINKS=shm,tcp compare 0 shm 100 shm shm shm shm
  FI_WEFT_LINKS=shm,tcp compare 2 'shm tcp' 100 shm tcp shm tcp
else
  export FI_WEFT_LINKS=verbs
  compare 2 datagram+verbs 30 verbs verbs verbs
  FI_WEFT_DATAGRAMS=0 compare 60 verbs 30 verbs verbs verbs
fi

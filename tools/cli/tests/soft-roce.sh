#!/usr/bin/env bash
# In two soft-RoCE guests: ping measures each rail, and doctor names what is wrong with a port or with memory.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
source "$(dirname "$0")/../../../scripts/lib/common.sh"
without_userfaultfd=${release%/*}/without-userfaultfd
if [[ -z ${GUEST_ID:-} ]]; then
  gcc -O2 -Wall -Wextra -Werror -o "$without_userfaultfd" "$root/tools/cli/tests/without-userfaultfd.c"
  unset "${!FI_@}"
  FI_PROVIDER_PATH=$release exec "$root/scripts/guest" --pair --rails 2 --timeout 150 "$(realpath "$0")"
fi

weft=$FI_PROVIDER_PATH/weft
has() { grep -Eq -- "$1" <<<"$said" || die "'$1' is not in: $said"; }
# With no PATH there are no MPIs to look at, which is slow in a guest.
doctor() { said=$("$@" env PATH=/absent "$weft" doctor) || die "doctor failed: $said"; }

if ((GUEST_ID == 1)); then
  "$weft" ping --listen "$GUEST_ADDR" &
  until ss -Htln | grep -q :18520; do sleep 0.1; done
  touch "$GUEST_SHARED/listening"
  wait $!
  ip link set rail0 down
  ip address flush dev rail1
  doctor
  has 'rxe0 port 1 is down'
  has 'rxe1 port 1 has no IP address'
  has 'fix: run ip address add .* dev rail1'
else
  until [[ -e $GUEST_SHARED/listening ]]; do sleep 0.1; done
  said=$("$weft" ping "$GUEST_PEER") || die "ping failed: $said"
  echo "$said"
  for path in 'verbs +rxe0:1' 'verbs +rxe1:1' "tcp +$GUEST_ADDR"; do has "^$path .* us .*B/s .* us$"; done
  doctor
  has 'weft can run here, over shm, verbs, tcp'
  [[ $said != *userfaultfd* ]] || die "doctor speaks of userfaultfd: $said"
  doctor setpriv --bounding-set -sys_admin "$without_userfaultfd"
  has 'warning +memory +userfaultfd is not allowed'
  has 'weft can run here, over shm, verbs, tcp'
  ulimit -l 64
  doctor setpriv --bounding-set -ipc_lock
  has 'locked memory is too low.*RLIMIT_MEMLOCK is 64 KiB'
  has 'weft can run here, over shm, tcp'
fi

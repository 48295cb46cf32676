# shellcheck shell=bash
# For the tests that play a site, with its own users and daemons. They need root.

# Unpacks Debian's Slurm, munge and Prometheus into $cache/site, once. Installing them would start their daemons.
need_site_tools() {
  local package folder=${cache:?}/site
  [[ -e $folder/.complete ]] && return
  say "unpacking Slurm, munge and Prometheus into $folder"
  rm -rf "$folder" && mkdir -p "$folder"
  as_root apt-get -qq update
  (cd "$folder" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download munge libmunge2 slurm-wlm-basic-plugins \
    slurm-client slurmctld slurmd prometheus)
  for package in "$folder"/*.deb; do dpkg-deb --extract "$package" "$folder" && rm "$package"; done
  for package in "$folder"/usr/sbin/*-wlm; do ln -sf "${package##*/}" "${package%-wlm}"; done
  touch "$folder/.complete"
}

# enter_site SECONDS: runs this script again with --inside, in namespaces of its own. Whatever it starts ends with it.
enter_site() {
  local folder status=0
  need_packages iproute2 util-linux jq
  need_site_tools
  folder=$(mktemp -d -p /var/tmp)
  as_root env -i PATH=/usr/sbin:/usr/bin HOME=/ CARGO_TARGET_DIR="$(dirname "${release:?}")" XDG_CACHE_HOME="${cache%/*}" \
    WEFT_TEST_FULL="${WEFT_TEST_FULL:-}" timeout --signal KILL "$1" \
    unshare --net --mount --uts --ipc --pid --mount-proc --kill-child "$0" --inside "$folder" || status=$?
  as_root rm -rf "$folder"
  exit $status
}

# furnish FOLDER: gives the site its tools and the users ada and bob, and copies weft to where they can read it.
furnish() {
  work=$1
  mount -t tmpfs -o mode=1777 none "$work" && cd "$work" || exit
  mkdir etc bin
  cp "${release:?}"/{weft,libweft_fi.so} bin
  gcc -O1 -Wall -Wextra -Werror -o bin/talker "${root:?}/tools/cli/tests/talker.c" -lfabric
  { cat /etc/passwd && printf '%s:x:%s:%s::%s:/bin/sh\n' ada 61001 61001 "$work" bob 61002 61002 "$work"; } >etc/passwd
  { cat /etc/group && printf '%s:x:%s:\n' ada 61001 bob 61002; } >etc/group
  printf '%s: files\n' passwd group hosts >etc/nsswitch.conf
  mount -t overlay -o "lowerdir=$cache/site/usr:/usr" overlay /usr
  mount -t tmpfs -o mode=755 none /run
  ip link set lo up
  export PATH=$work/bin:$PATH HOME=$work FI_PROVIDER_PATH=$work/bin FI_PROVIDER=weft
}

# Lays $work/etc over /etc.
use_etc() { mount -t overlay -o "lowerdir=$work/etc:/etc" overlay /etc; }

as() { setpriv --reuid "$1" --regid "$1" --clear-groups "${@:2}"; }

# eventually COMMAND...: waits until it succeeds.
eventually() {
  local deadline=$((SECONDS + 180))
  until "$@" >"$work/last" 2>&1; do
    ((SECONDS < deadline)) || die "'$*' never succeeded: $(<"$work/last")"
    sleep 0.1
  done
}

# has FILE PATTERN
has() { grep -Eq -- "$2" "$1" || die "'$2' is not in $1: $(<"$1")"; }

# is EXPECTED COMMAND...: whether the command prints that.
is() {
  local said
  said=$("${@:2}")
  [[ $said == "$1" ]] || { echo "'${*:2}' prints '$said', not '$1'" >&2 && false; }
}

# summary FILTER [ARGUMENT...]: a part of weft stats --json.
summary() { weft stats --json "${@:2}" | jq --compact-output "$1"; }

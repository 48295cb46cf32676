#!/usr/bin/env bash
# Installs the release build into a temporary prefix, and runs doctor, ping, top and stats from there.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
source "$(dirname "$0")/../../../scripts/lib/common.sh"
# shellcheck source=tools/cli/tests/packages.bash
source "$root/tools/cli/tests/packages.bash"
if [[ ${1:-} != --inside ]]; then
  need_packages iproute2 openmpi-bin
  isolated timeout 90 "$0" --inside
  exit
fi

unset "${!FI_@}"
work=$(mktemp -d) pids=()
trap 'kill "${pids[@]}" 2>/dev/null || true; rm -rf "$work"' EXIT
prefix="$work/a prefix"
weft=$prefix/bin/weft

listen() {
  "$@" "$weft" ping --listen 127.0.0.1 >"$work/listener" 2>&1 &
  pids=($!)
  until ss -Htln | grep -q :18520; do kill -0 "${pids[0]}" && sleep 0.05; done
}

say "install"
expect 0 'weft doctor' "$root/scripts/install" --no-build --prefix "$prefix"
expect 0 FI_WEFT_MAX_CONNS cat "$prefix/share/man/man7/fi_weft.7"

say "doctor"
export FI_WEFT_LINKS=shm,tcp FI_PROVIDER_PATH=$prefix/lib/libfabric
expect 0 'weft can run here, over shm, tcp' "$weft" doctor
also "FI_PROVIDER=weft.*FI_PROVIDER_PATH="
expect 0 '^\{"ok":true,' env -u FI_PROVIDER_PATH "$weft" doctor --json
expect 1 'plugin not found' env FI_PROVIDER_PATH="$work" "$weft" doctor
expect 1 'FI_WEFT_MAX_CONNS is "many"' env FI_WEFT_MAX_CONNS=many "$weft" doctor
expect 1 'FI_WEFT_SHM_DIR is .* a folder that exists' env FI_WEFT_SHM_DIR="$work/missing" "$weft" doctor
# No socket can be made there, so shm fails although tcp works.
expect 1 'export FI_WEFT_LINKS=tcp' env FI_WEFT_SHM_DIR=/proc "$weft" doctor
expect 0 Register-ArgumentCompleter "$weft" completions PowerShell
echo damaged >"$work/libweft_fi.so"
expect 1 'libfabric does not offer weft' env FI_PROVIDER_PATH="$work" "$weft" doctor
expect 0 'bypass libfabric, since OMPI_MCA_mtl sets' env OMPI_MCA_mtl=^ofi "$weft" doctor

say "ping, watched by top and stats"
expect 2 'start weft ping --listen' "$weft" ping 127.0.0.1
listen env
"$weft" ping 127.0.0.1 >"$work/ping" &
pids+=($!)
"$weft" top --interval 0.1 >"$work/top" &
pids+=($!)
while kill -0 "${pids[1]}" 2>/dev/null; do "$weft" stats --prometheus && sleep 0.1; done >"$work/metrics"
wait "${pids[1]}" && wait "${pids[0]}" || exit
kill "${pids[2]}"
expect 0 '^shm .* us .*B/s .* us$' cat "$work/ping"
also '^tcp +127.0.0.1 .* us .*B/s .* us$'
expect 0 '^pid [0-9]+ +pid [0-9]+ +(shm|tcp) +[1-9]' cat "$work/top"
expect 0 '^weft_messages_sent_total\{program="weft".*\} [1-9]' cat "$work/metrics"
expect 0 'No process' "$weft" stats

listen env FI_WEFT_LINKS=shm
expect 1 'tcp .* failed: at the other end: FI_WEFT_LINKS leaves tcp out' "$weft" ping 127.0.0.1

say "uninstall"
"$root/scripts/install" --uninstall --prefix "$prefix"
[[ -z $(find "$prefix" -type f) ]] || die "files are left in $prefix"

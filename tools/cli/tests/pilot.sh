#!/usr/bin/env bash
# With a pilot's plugin in libfabric's own folder, only programs that name weft get it.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
source "$(dirname "$0")/../../../scripts/lib/common.sh"
# shellcheck source=tools/cli/tests/packages.bash
source "$root/tools/cli/tests/packages.bash"
if [[ ${1:-} != --inside ]]; then
  need_packages iproute2 binutils libfabric-bin
  if command -v micromamba >/dev/null; then need_openmpi5; fi
  isolated timeout 300 "$0" --inside
  exit
fi

unset "${!FI_@}"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

say "the Debian package, on the system's libfabric"
dpkg-deb --extract "$("$root/scripts/package" --no-build --pilot "$work")" "$work/deb"
system() { over "$work/deb" /usr env "$@"; }
expect 0 'the weft authors' cat "$work/deb/usr/share/doc/weft/copyright"
also '^==== .*hashbrown'
for setting in FI_WEFT_JOB_KEY=key FI_WEFT_MAX_CONNS=many FI_PROVIDER=^udp FI_PROVIDER=^udp,weft; do
  expect 0 '^provider: tcp' system $setting fi_info
  never weft
done
expect 0 'libweft_fi.pilot keeps weft for programs that name it' system FI_LOG_LEVEL=info FI_LOG_PROV=weft fi_info
for filter in weft WEFT tcp,weft; do expect 0 '^provider: weft' system FI_PROVIDER=$filter fi_info; done
expect 0 '^provider: weft' system fi_info --provider weft
expect 0 'weft can run here, over shm' system PATH=/nowhere FI_WEFT_LINKS=shm /usr/bin/weft doctor

say "a link to a pilot's plugin"
mkdir "$work/links"
ln -s "$work"/deb/usr/lib/*/libfabric/libweft_fi.so "$work/links"
expect 0 '^provider: weft' env FI_PROVIDER_PATH="$work/links" FI_PROVIDER=weft fi_info
expect 0 '^provider: tcp' env FI_PROVIDER_PATH="$work/links" fi_info
never weft

if ! command -v micromamba >/dev/null; then
  [[ ${CI:-} != true ]] || die "Open MPI 5 needs micromamba"
  say "skipped: Open MPI 5, which needs micromamba"
  exit
fi
mpi=$cache/openmpi
gcc -Wall -Werror -isystem "$mpi/include" -o "$work/job" "$root/fabtests/mpi/all_to_all.c" -L"$mpi/lib" -Wl,-rpath,"$mpi/lib" -lmpi
install_weft() { "$root/scripts/install" --no-build --destdir "$work/mpi" --prefix "$mpi" "$@"; }
open_mpi_5() {
  job over "$work/mpi" "$mpi" timeout --kill-after 5 60 "$mpi/bin/mpirun" --allow-run-as-root --oversubscribe --bind-to none \
    --mca mpi_yield_when_idle 1 -n 2 "$@" "$work/job"
}

say "Open MPI 5, during a pilot and after an upgrade"
install_weft --pilot
install_weft
open_mpi_5
[[ ! -e $work/stats ]] || die "a job that does not name weft has used it"
open_mpi_5 -x FI_PROVIDER=weft --mca pml cm --mca mtl ofi
took_weft

say "Open MPI 5, once the pilot has ended"
install_weft --no-pilot
open_mpi_5
took_weft

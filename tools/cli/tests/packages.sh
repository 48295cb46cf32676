#!/usr/bin/env bash
# Each form of --libdir, the modulefile, and a job on the RPM's files. With WEFT_TEST_FULL the RPM is built
# from the source archive, Lmod loads the modulefile too, and the archive of binaries runs on glibc 2.28.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
source "$(dirname "$0")/../../../scripts/lib/common.sh"
# shellcheck source=scripts/lib/mpi.sh
source "$root/scripts/lib/mpi.sh"
# shellcheck source=tools/cli/tests/packages.bash
source "$root/tools/cli/tests/packages.bash"

# shellcheck disable=SC2016  # these are a folder's name
awkward='a $HOME [exit] {b "c" \d; & é'"'"
# Debian's Environment Modules would remove its Lmod, so a host that has that keeps it.
modules=/usr/share/lmod/lmod/init/bash
[[ -e $modules ]] || modules=/usr/share/modules/init/bash

test_libdirs() {
  local prefix=$work/prefix pair libdir folder
  say "--libdir"
  for pair in "lib64 $prefix/lib64" "$prefix/lib64/ $prefix/lib64" "$work/apart $work/apart" "../beside $work/beside"; do
    libdir=${pair% *} folder=${pair#* }/libfabric
    expect 0 "FI_PROVIDER_PATH=$folder$" "$root/scripts/install" --no-build --prefix "$prefix" --libdir "$libdir"
    expect 0 "export FI_PROVIDER_PATH=$folder$" env PATH=/nowhere FI_WEFT_LINKS=shm "$prefix/bin/weft" doctor
    also 'weft can run here, over shm'
    "$root/scripts/install" --uninstall --prefix "$prefix"
    [[ -z $(find "$prefix" "$folder" -type f) ]] || die "--libdir $libdir leaves files behind"
  done

  local staged=("$root/scripts/install" --no-build --destdir "$work/staged" --prefix /usr)
  "${staged[@]}" --pilot
  "${staged[@]}" --libdir /usr/lib64
  expect 0 libweft_fi.so ls "$work/staged/usr/lib64/libfabric"
  also libweft_fi.pilot
  "${staged[@]}" --no-pilot
  echo older >"$work/staged/usr/lib64/libfabric/libweft_fi.so"
  "${staged[@]}" --pilot
  cmp "$release/libweft_fi.so" "$work/staged/usr/lib64/libfabric/libweft_fi.so"
  expect 0 libweft_fi.pilot ls "$work/staged/usr/lib64/libfabric"
  "${staged[@]}" --uninstall --libdir /usr/lib64
  [[ -z $(find "$work/staged" -type f) ]] || die "two installations in one prefix leave files behind"
  expect 2 'cannot hold a colon' "$root/scripts/install" --no-build --prefix "$work/a:b"
}

# A Debian host on which the user has no compilers, and whose sudo and apt-get only record that they were called.
test_nothing_unasked() {
  local tool bare=(env HOME="$work/home" PATH="$work/tools")
  say "no packages unasked"
  mkdir "$work/tools"
  for tool in bash dirname realpath mkdir; do ln -s "$(command -v $tool)" "$work/tools"; done
  for tool in sudo apt-get; do
    printf '#!/bin/sh\necho "$*" >>%s/asked\nexit 9\n' "$work" | install /dev/stdin "$work/tools/$tool"
  done
  install /bin/false "$work/tools/dpkg-query"
  expect 2 'needs cargo.*--get-compilers' "${bare[@]}" "$root/scripts/install" --prefix "$work/home/.local"
  [[ ! -e $work/asked ]] || die "scripts/install ran apt-get unasked"
  expect 9 'installing with apt-get' "${bare[@]}" "$root/scripts/install" --prefix "$work/home/.local" --get-compilers
  expect 0 update cat "$work/asked"
}

# test_module INIT: the file that defines the module command.
test_module() {
  local prefix=$work/$awkward
  say "the modulefile, with $1"
  "$root/scripts/install" --no-build --prefix "$prefix" --libdir lib64 >/dev/null
  install -D "$prefix/share/modulefiles/weft" "$work/modules/weft/1"
  install -D "$prefix/share/modulefiles/weft.lua" "$work/modules/weft/1.lua"
  # shellcheck disable=SC2016  # the inner shell expands them
  job env -u MANPATH HOME="$work" bash -ec '
    source "$1"
    module use "$2"
    module load weft
    test "$(command -v weft)" = "$3/bin/weft"
    test "$FI_PROVIDER $FI_PROVIDER_PATH" = "weft $3/lib64/libfabric"
    [[ :$MANPATH: == *":$3/share/man:"* && :$MANPATH: == *::* ]]
    "${@:4}"
    module unload weft
    [[ $PATH != *"$3"* && -z ${!FI_PROVIDER*} ]]' bash "$1" "$work/modules" "$prefix" "${launch[@]}"
  took_weft
}

test_rpm() {
  local rpm=(rpm --root "$work/rpm" --nodeps) package=("$packages"/*.rpm)
  say "a job on the RPM's files, with the checkout hidden"
  expect 0 '^libfabric\(.*\) >= 1.17' rpm --dbpath "$work/database" --query --package --requires "${package[@]}"
  "${rpm[@]}" --install "${package[@]}" 2>"$work/said" || die "rpm cannot install: $(<"$work/said")"
  # shellcheck disable=SC2016  # the inner shell expands them
  job over "$work/rpm" /usr bash -ec '
    cd /
    mount -t tmpfs none "$1"
    mount -t tmpfs none "$2"
    source "$3"
    module use /usr/share/modulefiles
    module load weft
    PATH=/nowhere FI_WEFT_LINKS=shm /usr/bin/weft doctor
    cat /usr/share/licenses/weft/NOTICES
    "${@:4}"' bash "$release" "$root" "$modules" "${launch[@]}"
  took_weft
  also '^ok +plugin +/usr/lib(64)?/libfabric/libweft_fi.so'
  also '^==== .*hashbrown'
  diff <(cd "$root/packaging" && find . -path './slurm/*' | sort) <(cd "$work/rpm/usr/share/weft" && find . -path './slurm/*' | sort)
  "${rpm[@]}" --erase weft 2>/dev/null
  [[ -z $(find "$work/rpm/usr" -name '*weft*') ]] || die "rpm --erase leaves files behind"
}

# The job's root folder has no C library but 2.28.
test_old_glibc() {
  local old=$work/old sysroot=$cache/glibc-2.28/$HOSTTYPE-conda-linux-gnu/sysroot
  say "the archive of binaries, on glibc 2.28"
  mkdir -p "$work/unpacked" "$old"/{proc,dev,sys,tmp,lib64} "$old$cache"
  ln -s lib64 "$old/lib"
  tar --extract --strip-components 1 --directory "$work/unpacked" --file "$packages"/weft-*-linux-*.tar.gz
  "$work/unpacked/scripts/install" --destdir "$old" --prefix /opt/weft
  # shellcheck disable=SC2016  # the inner shell expands them
  local inside=(unshare --mount bash -ec '
    for folder in /proc /dev /sys "$2"; do mount --rbind "$folder" "$1$folder"; done
    mount --bind "$3/lib64" "$1/lib64"
    export LD_LIBRARY_PATH=$2/osu/run:$2/mpich/lib FI_PROVIDER=weft FI_PROVIDER_PATH=/opt/weft/lib/libfabric
    exec chroot "$1" "${@:4}"' bash "$old" "$cache" "$sysroot")
  expect 0 'version 2\.28' "${inside[@]}" /lib64/libc.so.6
  expect 0 'weft can run here, over shm, tcp' "${inside[@]}" /opt/weft/bin/weft doctor
  rm -rf "$work/stats"
  FI_WEFT_STATS=/tmp/stats MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1 expect 0 '^262144 .*Pass' \
    "${inside[@]}" "$cache/mpich/bin/mpiexec" "${mpich_hosts[@]}" -n 2 "$cache/osu/run/osu_bw" -c -m 4:262144 -x 1 -i 2
  never Fail
  mv "$old/tmp/stats" "$work"
  took_weft
}

unset "${!FI_@}"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
if [[ ${1:-} != --inside ]]; then
  need_packages iproute2 binutils rpm openmpi-bin libopenmpi-dev
  [[ -e $modules ]] || need_packages environment-modules
  if [[ -z ${WEFT_TEST_FULL:-} ]]; then
    timeout 300 "$root/scripts/package" --rpm --no-build "$work" >/dev/null
  else
    need_conda lmod lmod
    need_osu
    timeout 3600 "$root/scripts/package" --rpm "$work" >/dev/null
    timeout 3600 "$root/scripts/package" --binary "$work" >/dev/null
  fi
  isolated timeout 600 "$0" --inside "$work"
  exit
fi

packages=$2 launch=(timeout --kill-after 5 60 "${open_mpi[@]}" -n 2 "$work/job")
mpicc.openmpi -Wall -Werror -o "$work/job" "$root/fabtests/mpi/all_to_all.c"
test_libdirs
test_nothing_unasked
test_module "$modules"
test_rpm
if [[ -n ${WEFT_TEST_FULL:-} ]]; then
  test_module "$cache/lmod/lmod/lmod/init/bash"
  test_old_glibc
fi

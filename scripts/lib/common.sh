# shellcheck shell=bash
# Shared by the scripts: the checkout's folders, and installing what is missing.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# shellcheck disable=SC2034  # read by the scripts that source this file
release=${CARGO_TARGET_DIR:-$root/target}/release
cache=${XDG_CACHE_HOME:-$HOME/.cache}/weft
PATH=$PATH:/usr/sbin:/sbin:$HOME/.cargo/bin

say() { printf '== %s\n' "$*" >&2; }
die() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 2
}

# Prints the comment at the top of the running script.
usage() { sed -n '2,/^set /s/^# \?//p' "$0"; }

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Installs those of the named Debian packages that are missing.
need_packages() {
  local package missing=()
  command -v dpkg-query >/dev/null || {
    say "not a Debian system; assuming that these are installed: $*"
    return
  }
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "installing with apt-get: ${missing[*]}"
  as_root apt-get -qq update
  as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}" >/dev/null
}

need_compilers() {
  need_packages gcc libc6-dev
  command -v cargo >/dev/null || need_packages ca-certificates cargo-web
}

# Builds the plugin and the command into $release, and installs no package.
cargo_build() {
  say "building weft"
  (cd "$root" && cargo build --quiet --locked --release --package weft --package weft-cli)
}

# Builds weft, and installs what the C programs that test it need.
build() {
  need_packages gcc libc6-dev libfabric-dev libibverbs-dev librdmacm-dev
  need_compilers
  cargo_build
}

# Creates the conda-forge environment $cache/NAME from the given packages, once.
need_conda() {
  local prefix=$cache/$1
  shift
  [[ -e $prefix/.complete ]] && return
  say "installing from conda-forge into $prefix: $*"
  rm -rf "$prefix"
  micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" >/dev/null &&
    touch "$prefix/.complete"
}

# Installs the given wheels from PyPI into the prefix $cache/NAME, once. Debian's pip would add a folder called local.
need_wheels() {
  local prefix=$cache/$1
  shift
  [[ -e $prefix/.complete && $(<"$prefix/.complete") == "$*" ]] && return
  say "installing from PyPI into $prefix: $*"
  rm -rf "$prefix"
  DEB_PYTHON_INSTALL_LAYOUT=deb PIP_ROOT_USER_ACTION=ignore timeout 600 python3 -m pip install --quiet --prefix "$prefix" \
    --no-cache-dir --no-deps --ignore-installed --only-binary :all: "$@" &&
    echo "$*" >"$prefix/.complete"
}

# Runs a command in a network namespace of its own, which has loopback and nothing else.
isolated() {
  local user=()
  ((EUID == 0)) || user=(--user --map-root-user)
  unshare "${user[@]}" --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
}

# glibc 2.28 to link against, and a libgcc_s that runs on it.
need_old_glibc() {
  local platform=64
  [[ $(uname -m) == x86_64 ]] || platform=$(uname -m)
  need_conda glibc-2.28 "sysroot_linux-$platform=2.28" libgcc
}

need_openmpi5() { need_conda openmpi openmpi=5.0 libfabric=2.6; }

need_mvapich() { need_conda mvapich mvapich=4.1; }

# MPICH 5 with libfabric 2.6 in $cache/mpich, and the OSU programs in $cache/osu/run. They are MVAPICH's:
# copied out, and with that folder in LD_LIBRARY_PATH, they run on MPICH.
need_osu() {
  need_conda mpich mpich=5 libfabric=2.6
  need_mvapich
  [[ -e $cache/osu/run/libmpi.so.0 ]] && return
  mkdir -p "$cache/osu/run"
  find "$cache/mvapich/libexec" -type f -name 'osu_*' -exec cp {} "$cache/osu/run" \;
  ln -s "$cache/mpich/lib/libmpi.so.12" "$cache/osu/run/libmpi.so.0"
}

# shellcheck shell=bash
# For the tests of installed files, which set $work to a folder of their own.

# expect STATUS PATTERN COMMAND...
expect() {
  local status=0
  "${@:3}" >"${work:?}/said" 2>&1 || status=$?
  ((status == $1)) || die "${*:3} exited with $status: $(<"$work/said")"
  also "$2"
}
also() { grep -Eq -- "$1" "$work/said" || die "'$1' is not in: $(<"$work/said")"; }

never() { ! grep -Eq -- "$1" "$work/said" || die "'$1' is in: $(<"$work/said")"; }

# over TREE FOLDER COMMAND...: only this command sees the files of TREE/FOLDER in FOLDER.
over() {
  # shellcheck disable=SC2016  # the inner shell expands them
  unshare --mount sh -c 'mount -t overlay overlay -o "lowerdir=$1$2:$2" "$2" && shift 2 && exec "$@"' sh "$@"
}

# job COMMAND...: runs fabtests/mpi/all_to_all.c, which checks its data. Any reports of weft's go in $work/stats.
job() {
  rm -rf "$work/stats"
  FI_WEFT_STATS=$work/stats expect 0 '262144 bytes.*: 0 wrong words' "$@"
}

# Both ranks of that job must have sent through weft's shm link.
took_weft() {
  [[ $(grep -lE '"shm":\{[^}]*"messages_sent":[1-9]' "$work"/stats/*.json | wc -l) == 2 ]] || die "the job did not use weft: $(<"$work/said")"
}

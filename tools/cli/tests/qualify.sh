#!/usr/bin/env bash
# weft qualify with no RDMA: on one host, and on several that are network namespaces.
set -euo pipefail
# shellcheck source=tools/cli/tests/qualify.bash
source "$(dirname "$0")/qualify.bash"
if [[ ${1:-} != inside ]]; then
  need_packages jq python3 iproute2 openmpi-bin ${WEFT_TEST_FULL:+chromium}
  unset "${!FI_@}" "${!SLURM_@}"
  # The first process of a PID namespace takes all the others with it.
  isolated unshare --mount --uts --pid --fork --mount-proc "$(realpath "$0")" inside
  exit
fi

work=$(mktemp -d) weft=$release/weft
trap 'rm -rf "$work"' EXIT
out=$work/result mock=$root/tools/cli/tests/qualify-mock.py
export FI_PROVIDER_PATH=$release FI_WEFT_LINKS=shm,tcp
qualify=("$weft" qualify --quick --output "$out" "${patient[@]}")

say "one host, whose name is markup"
name="<img src=x>&'\"" key=a-key-that-must-not-show
printf %s "$name" >/proc/sys/kernel/hostname
ends 0 env FI_WEFT_JOB_KEY=$key FI_WEFT_JOBKEY=$key "${qualify[@]}"
has '^PASS: 9 experiments passed on 1 host'
for link in shm tcp; do
  shown "data on $link" "(.counters.links | keys) == [\"$link\"] and (.counters.links.$link | .writes * .reads * .atomics > 0)"
  shown "kill on $link" '.death != null'
  shown "speed on $link" '[.points[] | .latency_us > 0 and .bytes_per_second > 0] == [true, true, true, true]'
done
shown 'evict on tcp' '.counters.events.connections_evicted > 0'
[[ $(jq --raw-output '.hosts[0].name' "$out.json") == "$name" ]] || die "the host's name has changed"
page_shows "$out.html" PASS "within $name" 'weft, shm at 1.0 MiB'
! grep -q $key "$out.json" "$out.html" - <<<"$said" || die "the job key shows"
if [[ -n ${WEFT_TEST_FULL:-} ]]; then
  timeout 120 chromium --headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking \
    --user-data-dir="$work/browser" --dump-dom "file://$out.html" >"$work/dom.html" 2>/dev/null
  page_shows "$work/dom.html" PASS "within $name"
  ends 0 "$weft" qualify --output "$out" "${patient[@]}"
  shown 'speed on shm' '.points | length == 20'
fi
hostname login

say "bad input"
ends 2 "${qualify[@]}" --hosts 'n[3-1]'
has 'bad range; write it as'
ends 2 "${qualify[@]}" --hosts a --remote-shell absent
has 'cannot run absent.*--remote-shell'
ends 2 "${qualify[@]}" --rank 2 --size 2 --first a
has 'ranks count from 0'
ends 2 "${qualify[@]}" --only fast
has 'it takes reach, data'
ends 2 "$weft" qualify --output "$work/absent/result"
has 'cannot write .*--output'
ends 1 env FI_WEFT_MAX_CONNS=many "${qualify[@]}"
fails_with settings login 'FI_WEFT_MAX_CONNS is' 'unset it'
ends 1 "${qualify[@]}" --only break
fails_with experiments '' 'none of the experiments' 'name others'

say "mpirun"
ends 0 mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -n 2 "${qualify[@]}" --only ' Reach'
holds '.passed and .launcher == "Open MPI" and (.hosts | length) == 1 and any(.findings[]; .check == "ranks")'

mount -t tmpfs none /run
ip link add switch up type bridge
for n in 1 2 3 4; do
  ip netns add "n$n"
  ip link add "port$n" up master switch type veth peer name eth0 netns "n$n"
  ip -netns "n$n" address add "198.18.0.$n/24" dev eth0
  ip -netns "n$n" link set eth0 up
  ip -netns "n$n" link set lo up
done
# As ssh does, it prints a banner, drops the variables and hands the command to a shell.
cat >"$work/shell" <<END
#!/bin/sh
printf 'Welcome to %s' "\$1"
exec nsenter --net="/run/netns/\$1" unshare --uts env -i sh -c "hostname \$1; \$2"
END
chmod +x "$work/shell"
remote=("${qualify[@]}" --remote-shell "$work/shell")

say "three hosts by remote shell, and one that is not there"
printf '# rack\r\nn[1-2]\r\n\r\n n3 slots=4\r\nn9\r\n' >"$work/hosts"
ends 1 env FI_WEFT_JOB_KEY=$key "${remote[@]}" --hostfile "$work/hosts" --only reach,data
fails_with start n9 'did not start.*n9' 'no password'
holds '[.hosts[] | [.name, .job_key_group]] == [["n1", 1], ["n2", 1], ["n3", 1]]'
holds '[.experiments[] | [.pairs[].hosts[]] | unique] | length == 4 and all(. == ["n1", "n2", "n3"])'
shown "data on a job's own choice" '(.counters.links | keys) == ["tcp"]'

# rank N COMMAND...: runs the command on that host, with the variables of srun.
rank() {
  "$work/shell" "n$(($1 + 1))" "exec env FI_PROVIDER_PATH=${release@Q} FI_WEFT_LINKS=tcp SLURM_JOB_ID=7 SLURM_PROCID=$1 \
    SLURM_STEP_NUM_TASKS=3 SLURM_STEP_TASKS_PER_NODE='1(x3)' SLURM_STEP_NODELIST='198.18.0.[1-3]' timeout 600 env $(printf '%q ' "${@:2}")"
}
# Rank 0 runs in the background, until `leader_ends STATUS`.
lead() {
  rank 0 "$@" >"$work/said" 2>&1 &
  leader=$!
}
leader_ends() {
  local status=0
  wait $leader || status=$?
  said=$(<"$work/said")
  ((status == $1)) || die "rank 0 ended with $status: $said"
}

say "srun's variables, strangers at the port, and a host with another job key"
lead FI_WEFT_JOB_KEY=$key "${qualify[@]}" --only reach
said=$(rank 1 SLURM_JOB_ID=8 "${qualify[@]}" 2>&1) && die "another job's rank was admitted"
has 'refused this one: it belongs to another job'
ip address add 198.18.0.9/24 dev switch
exec {silent}<>/dev/tcp/198.18.0.1/18521
printf 'GET / HTTP/1.0\r\n\r\n' >/dev/tcp/198.18.0.1/18521
rank 1 FI_WEFT_JOB_KEY=another "${qualify[@]}" >/dev/null &
rank 2 FI_WEFT_JOB_KEY=$key "${qualify[@]}" >/dev/null
leader_ends 1
exec {silent}>&-
fails_with 'job key' n2 'job key number 2 on n2, but job key number 1 on n1, n3' 'same FI_WEFT_JOB_KEY'
shown 'reach on tcp' '.hosts == ["n1", "n3"]'

say "a rank that dies, and one that never comes"
lead "${qualify[@]}" --only reach
rank 1 "${qualify[@]}" >/dev/null &
rank 2 python3 "$mock" dying-rank "$("$weft" --version | cut -d' ' -f2)" >/dev/null
leader_ends 1
fails_with host n3 'rank was lost' 'host is up'
shown 'reach on tcp' '.hosts == ["n1", "n2"]'
lead "$weft" qualify --output "$out" --wait 1
leader_ends 1
has 'rank 1, rank 2 did not join in 1 seconds'

say "a rank takes no text from whoever holds the port"
lead python3 "$mock" false-leader
said=$(rank 1 "${qualify[@]}" 2>&1) && die "the order was taken"
has 'not this release of weft qualify'
leader_ends 0

say "the time limit"
ends 1 "$weft" qualify --output "$out" --time-limit 1
has 'time limit was reached|did not finish checking its set-up in time'

[[ -n ${WEFT_TEST_FULL:-} ]] || exit 0

say "one host of four with no cable"
ip link set port3 nomaster
ends 1 "$weft" qualify --quick --output "$out" --remote-shell "$work/shell" --hosts 'n[1-4]' --only reach,evict
fails_with 'reach on tcp' n3 'nothing gets through' 'check the cable'
shown 'evict on tcp' '.hosts | index("n3") == null'
ip link set port3 master switch

say "a switch port with a small MTU"
ip link set port2 mtu 1000
# A bridge passes on a batch of segments whatever their size.
for n in 1 2; do ip -netns "n$n" link set eth0 gso_max_segs 1; done
ends 1 "$weft" qualify --quick --output "$out" --remote-shell "$work/shell" --hosts n1,n2 --only reach
fails_with 'reach on tcp' n1,n2 'large ones do not' MTU
ip link set port2 mtu 1500

say "a host whose processes are stopped in mid-run"
lead "$weft" qualify --output "$out" --only speed,data --patience 5
rank 1 "${qualify[@]}" >/dev/null &
rank 2 "${qualify[@]}" >/dev/null 2>&1 &
until grep -q 'fit for experiments' "$work/said"; do sleep 0.1; done
mapfile -t stopped < <(ip netns pids n3)
kill -STOP "${stopped[@]}" || true
leader_ends 1
holds 'any(.findings[]; .check == "host" and .hosts == ["n3"])'
shown 'speed on tcp' '.hosts == ["n1", "n2"]'

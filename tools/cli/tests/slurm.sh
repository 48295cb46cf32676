#!/usr/bin/env bash
# Runs jobs under Debian's Slurm with weft's prologs, on two nodes that are namespaces.
# With WEFT_TEST_FULL, a job runs into its time limit where it would otherwise be cancelled.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
source "$(dirname "$0")/../../../scripts/lib/common.sh"
# shellcheck source=tools/cli/tests/site.bash
source "$root/tools/cli/tests/site.bash"
if [[ ${1:-} != --inside ]]; then
  need_packages openmpi-bin libopenmpi-dev libreadline8 liblz4-1 libnuma1 libpam0g hostname
  enter_site 600
fi

furnish "$2"
trap '(($? == 0)) || tail -n 8 "$work"/*.log' EXIT
mkdir -p etc/{slurm,munge,weft} state
cp -r "$root/packaging/slurm" prologs
(umask 077 && head -c 32 /dev/urandom >etc/weft/slurm.secret && head -c 128 /dev/urandom >etc/munge/munge.key)
printf '%s\n' '127.0.0.1 localhost' '198.18.0.9 login' '198.18.0.1 node1' '198.18.0.2 node2' >etc/hosts
cat >etc/slurm/slurm.conf <<EOF
ClusterName=loom
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=$work/state
SlurmdSpoolDir=/run/slurmd
SlurmctldLogFile=$work/controller.log
SlurmdPidFile=$work/%n.pid
SlurmdLogFile=$work/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
MessageTimeout=60
NodeName=node[1-2] CPUs=16
PartitionName=all Nodes=ALL Default=YES
Prolog=$work/prologs/prolog
TaskProlog=$work/prologs/task-prolog
Epilog=$work/prologs/epilog
PrologFlags=Alloc
PropagateResourceLimitsExcept=MEMLOCK
EOF
# The nodes use no control groups. Version 2's plugin would ask the real host's systemd for one.
echo CgroupPlugin=cgroup/v1 >etc/slurm/cgroup.conf
use_etc

# Each host has its own network, name, temporary files and munge.
start_munge='mkdir -m 755 /run/munge && munged --force --log-file /run/munge/log --seed-file /run/munge/seed'
hostname login
ip link add switch type bridge && ip address add 198.18.0.9/24 dev switch && ip link set switch up
sh -c "$start_munge"
slurmctld
for n in 1 2; do
  ip netns add "node$n"
  ip link add "port$n" master switch up type veth peer eth0 netns "node$n"
  ip netns exec "node$n" unshare --uts sh -ec "hostname node$n; mount -t tmpfs -o mode=755 none /run
    mount -t tmpfs none /tmp; mount -t tmpfs none /dev/shm
    ip address add 198.18.0.$n/24 dev eth0; ip link set eth0 up; ip link set lo up; $start_munge; mkdir /run/slurmd; slurmd"
done
eventually is '2 idle' sinfo --noheader --format '%D %T'

say "doctor's srun line runs Open MPI on both nodes"
mpicc.openmpi -O1 -o your-program "$root/fabtests/mpi/all_to_all.c"
as ada weft doctor >findings
has findings "^ok +slurm +jobs get slurmd's locked-memory limit"
line=$(grep -F -A 2 '# Open MPI' findings | grep -m 1 ' srun ')
as ada env -u FI_PROVIDER -u FI_PROVIDER_PATH FI_WEFT_STATS="$work/mpi" FI_WEFT_MAX_CONN=8 OMPI_MCA_mpi_yield_when_idle=1 \
  bash -c "${line/-n 2/-N 2 --ntasks-per-node 2}" >mpi.log 2>&1
has mpi.log '262144 bytes a pair, 4 rounds: 0 wrong words'
is '[["1",0,"node1"],["1",1,"node1"],["1",2,"node2"],["1",3,"node2"]]' summary '[.processes[] | [.job, .rank, .host]]' mpi
is '[["shm","tcp"],true,false]' summary '[(.links | keys), all(.links[]; .messages_sent > 0), any(.processes[]; .open)]' mpi
is 1 grep -c FI_WEFT_MAX_CONN mpi.log
has mpi.log '^weft: FI_WEFT_MAX_CONN is not .* FI_WEFT_MAX_CONNS\? \[job 1, rank 0, process [0-9]+ on node1\]$'

say "srun starts weft qualify"
as ada srun -N 2 --ntasks-per-node 1 weft qualify --quick --only reach --json --output /tmp/qualified >qualified.json
is '[["node1","node2"],["passed"]]' jq -c '[[.hosts[].name], ([.experiments[].status] | unique)]' qualified.json

say "all tasks of a job have one key, however they are started, and no other job has it"
show=(printenv FI_WEFT_JOB_KEY)
as ada srun -N 2 -n 4 "${show[@]}" >keys-srun
as ada salloc --quiet -N 2 sh -c "srun -n 2 ${show[*]} && srun -N 1 -n 1 -w node2 ${show[*]}" >keys-salloc
as ada salloc --quiet -w node1 : -w node2 sh -c "srun --het-group 1 ${show[*]} && srun ${show[*]} : ${show[*]}" >keys-heterogeneous
# This job is submitted with another's key in its environment, as from inside that job.
as ada env FI_WEFT_JOB_KEY="$(head -n 1 keys-srun)" sbatch --quiet --wait -N 2 --output keys-sbatch \
  --wrap "${show[*]} && srun ${show[*]} && mpirun.openmpi --bind-to none -n 2 --map-by node ${show[*]}"
for case in srun:4 salloc:3 heterogeneous:3 sbatch:5; do
  is "${case#*:}" grep -Ecx "$(grep -Ex -m 1 'slurm-[0-9a-f]{64}' "keys-${case%:*}")" "keys-${case%:*}"
done
is 4 grep -c . <(sort -u keys-*)
is mine as ada env FI_WEFT_JOB_KEY=mine srun "${show[@]}"
as ada srun weft doctor >findings
has findings '^ok +slurm +job [0-9]+ has a key from the prolog'

say "a second job cannot reach the first, or read its key"
# Debian's libfabric loads a library that would turn SIGTERM into exit(), and so give weft a last word.
export IPATH_NO_BACKTRACE=1
job=$(as ada env FI_WEFT_STATS="$work/stats" FI_WEFT_STATS_INTERVAL=1 sbatch --parsable -N 2 -n 4 --output first.log \
  --time "$([[ $WEFT_TEST_FULL ]] && echo 1 || echo 10)" --wrap "srun --overlap -N 1 -n 1 -w node1 talker listen name &
    until [ -s name ]; do sleep 0.1; done; srun --overlap -N 1 -n 1 -w node2 talker send name 25 stay")
eventually grep -q 'received 25' first.log
for user in ada bob; do
  as $user srun -w node2 talker send name 1 >second.log 2>&1 && die "$user's second job has reached the first"
  has second.log '^weft: operations with .* on (node1|198.18.0.1) failed: the peer turned this endpoint away.* \[job [0-9]+, rank 0, process [0-9]+ on node2\]$'
done
is 25 grep -c '^received' first.log
as bob srun -w node1 sh -c "SLURM_JOB_ID=$job prologs/task-prolog; cat /run/weft/$job.key /etc/weft/slurm.secret" >second.log 2>&1 || true
is 2 grep -c 'Permission denied' second.log
has second.log FI_WEFT_JOB_KEY=slurm-missing-

say "root sees the job on its node"
eventually is "[[\"$job\",61001,25]]" ip netns exec node2 sh -c "weft stats --json | jq -c '[.jobs[] | [.job, .uid, .traffic.messages_sent]]'"

say "a killed job leaves its counters"
saved() { is '[25,25,true,true]' summary '[.links.tcp | .messages_sent, .messages_received] + [.strangers >= 2, any(.flows[]; .waiting != "")]' stats; }
eventually saved
if [[ $WEFT_TEST_FULL ]]; then
  eventually is TIMEOUT squeue --noheader --states all --job "$job" --format %T
else
  scancel "$job"
fi
eventually is '' squeue --noheader
is '[25,25]' summary '[.links.tcp | .messages_sent, .messages_received]' stats
weft stats stats --job "$job" >report
has report "^$job +61001 +talker +2 +2 +25 "
has report '^- [12] of 2 processes did not close'

say "the epilog removes the keys, and a node with a bad secret admits nobody and drains nothing"
chmod 644 etc/weft/slurm.secret
for n in 1 2; do
  pid=$(<"node$n.pid")
  eventually is '' ls "/proc/$pid/root/run/weft"
  nsenter --target "$pid" --mount mount --bind "$work/etc/weft" /etc/weft
done
as ada srun -N 2 sh -c "${show[*]} && weft doctor" >missing.log
is 2 grep -c ^slurm-missing- <(sort -u missing.log)
has missing.log '^warning +slurm +job [0-9]+ has no key from the Prolog, .*slurm.secret must belong to root and have mode 600'
eventually is '2 idle' sinfo --noheader --format '%D %T'

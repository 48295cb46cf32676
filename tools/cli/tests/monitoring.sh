#!/usr/bin/env bash
# Two users run jobs on one host, and root totals them for Prometheus, whose promtool checks the output.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
source "$(dirname "$0")/../../../scripts/lib/common.sh"
# shellcheck source=tools/cli/tests/site.bash
source "$root/tools/cli/tests/site.bash"
if [[ ${1:-} != --inside ]]; then
  need_packages python3 procps
  enter_site 400
fi

furnish "$2"
use_etc
export FI_WEFT_LINKS=tcp

# start USER JOB COUNT: a job of two processes, which has sent COUNT messages and then waits.
start() {
  SLURM_JOB_ID=$2 SLURM_PROCID=0 as "$1" talker listen "$2.name" >"$2.log" &
  eventually test -s "$2.name"
  SLURM_JOB_ID=$2 SLURM_PROCID=1 as "$1" talker send "$2.name" "$3" stay >"$2.sender" &
  eventually grep -q delivered "$2.sender"
  eventually grep -q "received $3" "$2.log"
}

# scraped SAMPLE...: whether a scrape has each of them. promtool must accept it too.
scraped() {
  local sample
  weft stats --prometheus=totals >scrape 2>warnings && promtool check metrics <scrape || return
  for sample; do grep -Fxq "weft_$sample" scrape || { echo "no weft_$sample in: $(grep -v ' 0$\|^#' scrape)" && return 1; }; done
}

start ada 7 20
start bob 8 5

say "root sees all jobs, and a user only their own"
jobs='[.jobs[] | [.job, .uid, .processes, .traffic.messages_sent]]'
eventually is '[["7",61001,2,20],["8",61002,2,5]]' summary "$jobs"
eventually is '[["8",61002,2,5]]' as bob sh -c "weft stats --json | jq -c '$jobs'"
ask='import socket, sys
for name in sys.argv[1:]:
    with socket.socket(socket.AF_UNIX) as line:
        line.connect("\0" + name)
        sys.stdout.write(line.makefile().read())'
mapfile -t sockets < <(grep -o 'weft-live-.*' /proc/net/unix | sort -u)
is '"8" "8"' echo "$(as bob python3 -c "$ask" "${sockets[@]}" | jq .job | paste -sd ' ')"
eventually sh -c "weft top --count 1 | grep -E '^job 7 rank 1 +job 7 rank 0 +tcp +- +280 B$'"
eventually sh -c "weft top --count 1 --job 8 | grep -x 'talker: 2 processes, 2 endpoints'"

say "promtool accepts each form"
weft stats --prometheus | promtool check metrics
for form in --prometheus --prometheus=totals; do
  weft stats "$root/tools/cli/tests/samples/stats-format-1.log" $form | promtool check metrics
done
sent=('node_messages_sent_total{link="tcp"} 25' 'job_messages_sent_total{job_id="7",uid="61001",link="tcp"} 20')
eventually scraped "${sent[@]}" 'node_processes 4' 'job_processes{job_id="8",uid="61002"} 2'
grep -E 'pid=|rank=|weft://' scrape && die "the totals name a process"
as bob weft stats --prometheus=totals >said 2>&1 && die "bob has written root's totals"
has said 'give --state a file that you can write'
eventually as bob sh -c 'weft stats --prometheus=totals --state bob.json | grep -Fx "weft_node_messages_sent_total{link=\"tcp\"} 5"'

say "totals do not fall when a process stops or exits"
sender=$(pgrep -f '^talker send 7.name')
kill -STOP "$sender"
eventually scraped "${sent[@]}" 'node_unanswered_processes 1'
kill -CONT "$sender"
eventually scraped "${sent[@]}" 'node_unanswered_processes 0'
kill -KILL "$sender"
eventually scraped "${sent[@]}" 'node_processes 3'
SLURM_JOB_ID=7 as ada talker send 7.name 4 stay >/dev/null &
sent=('node_messages_sent_total{link="tcp"} 29' 'job_messages_sent_total{job_id="7",uid="61001",link="tcp"} 24')
eventually scraped "${sent[@]}"

say "a user's bad answers spoil nobody else's"
python3 "$root/tools/cli/tests/impostors.py" 61002 >impostors
eventually is 7 grep -c listening impostors
is_unspoilt() {
  scraped "${sent[@]}" 'node_processes 5' 'node_unanswered_processes 6' \
    'job_reads_total{job_id="7\"} 1\\n\\u{1b}[2J",uid="61002",link="tcp"} 3' || return
  for cause in 'over 16 MiB' 'does not answer' 'not a whole report' 'in format 2' 'over 256 bytes' 'impossible count'; do
    is 1 grep -c "$cause" warnings || return
  done
}
eventually is_unspoilt
! grep -F -e made-up -e $'\e' scrape warnings || die "an impostor's text has got through"

# shellcheck shell=bash
# The guest's second stage: brings up the RDMA devices, runs the job and powers off.
count=1 rails=1 driver=rxe folder=/ command=()
# shellcheck source=/dev/null
source /run/control/job
other=$((count - 1 - GUEST_ID))
export GUEST_SHARED=/run/shared GUEST_COUNT=$count
export GUEST_ADDR=198.18.0.$((GUEST_ID + 1)) GUEST_PEER=198.18.0.$((other + 1))

# Leaves a mark for the other guest, and waits for its own.
meet() {
  echo "$2" >"/run/control/$1$GUEST_ID"
  while [[ ! -e /run/control/$1$other ]]; do sleep 0.1; done
}

ln -s /proc/self/fd /dev/fd
ulimit -n 65536 -l unlimited
hostname "guest$GUEST_ID"
printf '127.0.0.1 localhost\n198.18.0.1 guest0\n198.18.0.2 guest1\n' >/etc/hosts
ip link set lo up
[[ $driver == rxe ]] || insmod "/run/control/$driver.ko"
for ((n = 0; n < rails; n++)); do
  if ((count == 2)); then ip link set "eth$n" name "rail$n"; else ip link add "rail$n" type dummy; fi
  ip address add "198.18.$n.$((GUEST_ID + 1))/24" dev "rail$n"
  ip link set "rail$n" up mtu 9000
  rdma link add "$driver$n" type "$driver" netdev "rail$n"
done

meet up yes
(cd "$folder" && "${command[@]}") </dev/null >>"/run/control/output$GUEST_ID" 2>&1
meet "done" $?
sync
echo o >/proc/sysrq-trigger
sleep 30

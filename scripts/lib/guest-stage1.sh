#!/bin/sh
# The guest's first process, in BusyBox: lays a scratch layer over the host's files and enters it.
ln -s sh /bin/busybox
/bin/busybox --install -s /bin
while read -r module; do insmod "$module"; done </load-order

share() { mkdir -p "$2" && mount -t 9p -o "trans=virtio,msize=524288$3" "$1" "$2"; }
fresh() { mkdir -p "$2" && mount -t "$1" none "$2"; }

share files /below ,ro,cache=loose
fresh tmpfs /above
mkdir /above/changes /above/work /new
mount -t overlay -o lowerdir=/below,upperdir=/above/changes,workdir=/above/work none /new
fresh proc /new/proc
fresh sysfs /new/sys
fresh devtmpfs /new/dev
fresh devpts /new/dev/pts
fresh tmpfs /new/dev/shm
fresh tmpfs /new/run
share control /new/run/control
share shared /new/run/shared
exec switch_root /new /bin/bash /run/control/stage2

#!/usr/bin/env bash
# Process 1 of a host, in network, PID, mount and UTS namespaces of its own. Only DISK outlasts it.
set -euo pipefail
name=$1 disk=$2 packages=$3
[ $$ = 1 ] || { echo "This is not the first process of a namespace, so it changes nothing." >&2; exit 1; }

hostname "$name"
mount -t tmpfs none /mnt
mkdir /mnt/disk /mnt/packages /mnt/shared
mkdir -p -m 777 "$disk/../shared"
mount --bind "$disk/../shared" /mnt/shared
mount --bind "$disk" /mnt/disk
mount --bind -o ro "$packages" /mnt/packages
cd /mnt/disk
for folder in etc var; do
  mkdir -p "$folder" "work/$folder"
  mount -t overlay none -o "lowerdir=/$folder,upperdir=$PWD/$folder,workdir=$PWD/work/$folder" "/$folder"
done
rm -rf tmp
mkdir -m 1777 tmp
mount --bind tmp /tmp
mount --bind home /home
mount -t tmpfs none /dev/shm
mount -t tmpfs -o mode=755 none /run
mkdir /run/sshd

# apt and pip run as written, but have no source: what they are asked for is already there.
rm -rf /etc/apt/sources.list /etc/apt/sources.list.d/*
printf '[install]\nno-index = yes\nno-build-isolation = no\n' >/etc/pip.conf # pip reads this "no" as "do not isolate".

rm -f /etc/resolv.conf
cp hosts /etc/hosts
if ! id rehearsal >/dev/null 2>&1; then
  useradd --home-dir /home/rehearsal --shell /bin/bash --password '*' rehearsal
  cp -n /etc/skel/.bashrc /etc/skel/.profile /home/rehearsal
  echo 'rehearsal ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/rehearsal
  ssh-keygen -q -t ed25519 -N '' -f host_key
fi
chown -R rehearsal: /home/rehearsal

ip link set lo up
/usr/sbin/sshd -D -f "$PWD/sshd_config" -h "$PWD/host_key" -E "$PWD/sshd.log" &
echo booted
wait

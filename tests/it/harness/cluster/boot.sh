#!/bin/bash
# boot.sh STATE HOST [PATH...]: process 1 of a test host, in namespaces of its own.
# It says "booting" and its id outside, waits for a line once its network is plugged in, says "up",
# and takes the host down when its input closes. Each PATH is made reachable for the test user.
set -eu
state=$1 host=$2
shift 2

read -r outside _ </proc/self/stat
echo "booting $outside"
read -r _
exec 3>&1 4<&0 </dev/null >>"$state/log/$host.console" 2>&1

hostname "$host"
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t tmpfs -o mode=755 none /sys/fs/cgroup
for controller in cpu cpuacct cpuset devices freezer memory; do
    mkdir "/sys/fs/cgroup/$controller"
    mount -t cgroup -o "$controller" none "/sys/fs/cgroup/$controller"
done
mount -t tmpfs -o mode=755 none /run
mkdir /run/{local,munge,slurmd,sshd,reach}
mount -t tmpfs none /run/local
mount -t tmpfs none /dev/shm
cp /proc/sys/kernel/random/uuid /run/boot
mount --bind /run/boot /proc/sys/kernel/random/boot_id
for entry in "$state"/etc/*; do
    mount --bind "$entry" "/etc/${entry##*/}"
done

# A closed directory such as /root is replaced by an open one that holds only these paths.
for path; do
    mkdir -p "/run/reach$path"
    mount --bind "$path" "/run/reach$path"
done
for path; do
    above=$path
    while above=${above%/*} && [[ $above ]]; do
        [[ $(stat -c %A "$above") == *[xt] ]] || mount --rbind "/run/reach$above" "$above"
    done
done

/usr/sbin/sshd -E "$state/log/$host.sshd"
if [[ -e /etc/slurm/slurm.conf ]]; then
    install -m 400 "$state/munge.key" /run/munge/key
    munged --key-file=/run/munge/key --seed-file=/run/munge/seed --log-file=/run/munge/log
    if [[ $host == login ]]; then slurmctld; else slurmd -b; fi
fi

echo up >&3
# Meanwhile the shell waits for the orphans that it inherits.
read -r _ <&4 || true

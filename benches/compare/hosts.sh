#!/usr/bin/env bash
# Pretend hosts on one machine, for `compare --hosts`: namespaces on a bridge that leads nowhere else.
#
#   hosts.sh with COUNT COMMAND...        makes hosts 10.77.0.1 and so on, for as long as the command runs
#   hosts.sh HOST COMMAND...              runs a command on one of them, as ssh would
#   hosts.sh job COUNT RANKS COMMAND...   runs it as a job of unisono, with so many ranks on each
#   hosts.sh pin COMMAND...               gives a rank its share of the CPUs
#
# For `with`, LINK_RATE=1gbit shapes each host's link in both directions, and LINK_DELAY_US=2000 delays each packet.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

# The burst holds two of TCP's longest packets, and the queue is about as long as that of a switch.
shape() {
    [[ -z ${LINK_RATE-} ]] || tc "${@:2}" qdisc add dev "$1" root tbf rate "$LINK_RATE" burst 128kb latency 20ms
}

# Makes the bridge a router, which sends all that comes from a host through the relay in delay.c.
delay() {
    cc -O2 "$(dirname "$0")/delay.c" -o /run/delay
    sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.{all,default,switch}.{rp_filter,send_redirects}=0
    ip tuntap add relay mode tun vnet_hdr
    ip link set relay mtu 9000 txqueuelen 10000 up
    ip route add default dev relay table 77
    ip rule add iif switch table 77
    /run/delay relay "$LINK_DELAY_US" &
    for host in $(ip netns list | cut -d ' ' -f 1); do
        ip -n "$host" route add 10.77.0.254 dev eth0
        ip -n "$host" route replace 10.77.0.0/24 via 10.77.0.254
    done
}

verb=$1 pids=()
shift
case $verb in
with)
    exec unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc "$0" build "$@"
    ;;
build)
    mount -t tmpfs tmpfs /run
    ip link set lo up
    ip link add switch up type bridge
    ip address add 10.77.0.254/24 dev switch
    for number in $(seq "$1"); do
        host=10.77.0.$number
        ip netns add "$host"
        ip link add "port$number" mtu 9000 up master switch type veth peer eth0 mtu 9000 netns "$host"
        ip -n "$host" address add "$host/24" dev eth0
        ip -n "$host" link set eth0 up
        ip -n "$host" link set lo up
        shape "port$number"
        shape eth0 -n "$host"
        mkdir "/run/$host"
        cat /proc/sys/kernel/random/uuid >"/run/$host/boot_id"
    done
    [[ -z ${LINK_DELAY_US-} ]] || delay
    "${@:2}"
    ;;
job)
    # `unisono run` would give each host a session. Linux schedules sessions as groups, and a rank
    # then cannot yield a shared core to another host's. The peers' ranks are all in one session too.
    export WORLD_SIZE=$(($1 * $2)) MASTER_ADDR=10.77.0.1 MASTER_PORT=7000 UNISONO_SECRET=- SAME_BOOT=1
    for number in $(seq "$1"); do
        "$0" "10.77.0.$number" "$(printf '%q ' "$0" ranks $(($2 * (number - 1))) "${@:2}")" &
        pids+=($!)
    done
    for pid in "${pids[@]}"; do wait "$pid"; done
    ;;
ranks)
    for rank in $(seq "$1" $(($1 + $2 - 1))); do
        RANK=$rank "$0" pin "${@:3}" &
        pids+=($!)
    done
    for pid in "${pids[@]}"; do wait "$pid"; done
    ;;
pin)
    rank=${RANK:-$OMPI_COMM_WORLD_RANK} share=$(($(nproc) / ${WORLD_SIZE:-$OMPI_COMM_WORLD_SIZE}))
    ((share > 0)) || exec "$@"
    exec taskset -c "$((rank * share))-$((rank * share + share - 1))" "$@"
    ;;
*)
    # UCX and UCC tell hosts apart by their boot. Unisono learns from it which ranks share cores, as
    # the peers do from an option, so the hosts of `job` keep the machine's.
    reboot="mount --bind /run/$verb/boot_id /proc/sys/kernel/random/boot_id"
    [[ -z ${SAME_BOOT-} ]] || reboot=true
    TMPDIR=/run/$verb exec ip netns exec "$verb" unshare --uts --ipc --pid --fork --kill-child --mount-proc \
        bash -c "$reboot; hostname host${verb##*.}; $*"
    ;;
esac

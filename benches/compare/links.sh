#!/usr/bin/env bash
# Times an allreduce on shaped links against what the links allow, and prints a row of Markdown for each layout.
#
#   links.sh rate GBIT BYTES,... HOSTSxRANKS...    the share of the link's rate that it reaches
#   links.sh delay MS BYTES,... HOSTSxRANKS...     its time in one-way delays, on links of 1 Gbit/s
#
# UNISONO is the command to time, by default target/release/unisono. No network is named, so the data is
# encrypted. With UNISONO_NETWORK=eth0 it travels plain.
set -euo pipefail
hosts=$(dirname "$(realpath "$0")")/hosts.sh
unisono=$(realpath "${UNISONO:-target/release/unisono}")
figure=$1 value=$2 sizes=$3
case $figure in
rate) export LINK_RATE=${value}gbit ;;
delay) export LINK_RATE=1gbit LINK_DELAY_US=$((value * 1000)) ;;
*) echo "usage: links.sh rate|delay VALUE BYTES,... HOSTSxRANKS..." >&2 && exit 2 ;;
esac
unset UCX_NET_DEVICES
for layout in "${@:4}"; do
    count=${layout%x*}
    "$hosts" with "$count" "$hosts" job "$count" "${layout#*x}" \
        "$unisono" bench --format plain --buffer vec --collectives allreduce --bytes "$sizes" |
        awk -v layout="$layout" -v hosts="$count" -v figure="$figure" -v value="$value" '
            figure == "rate" { row = row sprintf(" %.0f%% |", 100 * 2 * (hosts - 1) / hosts * $2 * 8 / (value * 1000) / $3) }
            figure == "delay" { row = row sprintf(" %.2f |", $3 / (value * 1000)) }
            END { print "| " layout " |" row }'
done

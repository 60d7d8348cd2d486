#!/usr/bin/env bash
# Datagrams between two hosts, under both handshakes, with the devices' counters as proof.
# shellcheck source=tests/lab/lib.sh disable=SC2317
source "$(dirname "$0")/lib.sh"
need sockperf iperf3 udpong nft

peer=$build_dir/tests/lab/datagram-peer
real_device=${RDMA_TEST_DEVICE:-}
auto_port=7001 plain_port=7002 native_port=7003 eager_port=7004

# add_device NUMBER TYPE HOST: a further device, with the address 10.(77 + NUMBER).0.HOST.
add_device() {
	# Not a macvlan: the first device would answer for its addresses too.
	ip link add "extra$1" up mtu 1500 type gretap remote "10.77.0.$((3 - $3))" key "$1"
	ip addr add "10.$((77 + $1)).0.$3/24" dev "extra$1"
	rdma link add "$2$1" type "$2" netdev "extra$1"
}

add_devices() {
	ibv_devices >/dev/null # a guest takes seconds to read the providers for the first time
	[[ -n $real_device ]] || { add_device 1 rxe "$1" && add_device 2 siw "$1"; }
}

forever() { while :; do "$@" 2>/dev/null; done; }

servers() {
	local port
	add_devices 2
	forever preloaded "$peer" echo $auto_port &
	forever preloaded RS_HANDSHAKE=native "$peer" echo $native_port &
	preloaded RS_PROMOTE_AFTER=0 "$peer" echo $eager_port &
	"$peer" echo $plain_port &
	preloaded RS_PROMOTE_AFTER=100 sockperf server -i "$LAB_B" -p 11111 >/dev/null &
	preloaded RS_PROMOTE_AFTER=100 iperf3 -s >/dev/null &
	preloaded udpong -b "$LAB_B" >/dev/null &
	for port in $auto_port $native_port $eager_port $plain_port 11111 7174; do await_port udp "$port"; done
	await_port 5201
	lab_signal ready
	wait
}

on_ud() { preloaded RSTEST_PATH=ud "$@"; }
udp_sent() { echo $(($(kernel_counter Udp OutDatagrams))); }

# check_at_most NAME MAXIMUM ACTUAL
check_at_most() {
	if [[ -n $3 ]] && (($3 <= $2)); then ok "$1 ($3)"; else fail "$1: expected at most $2, got '$3'"; fi
}

# check_mostly_ud NAME COMMAND...: the device carries most of this host's datagrams. On a loaded
# machine a program that runs for `seconds` may end before it has moved, and is run for longer.
check_mostly_ud() {
	local name=$1 device kernel seconds
	shift
	for seconds in 8 24 72; do
		device=$(rdma_packets) kernel=$(udp_sent)
		check "$name" "$@" || return
		device=$(($(rdma_packets) - device)) kernel=$(($(udp_sent) - kernel))
		((device < kernel + 200)) || break
	done
	check_at_least "$name: device packets, against $kernel by UDP" $((kernel + 200)) "$device"
}

timed() { preloaded "$@" -t "$seconds"; }

programs() {
	local -x RS_PROMOTE_AFTER=100 # they run for a fixed time, in which a guest makes few calls
	# Not its echo mode, which never ends once one answer is a millisecond late, on the kernel too.
	check_mostly_ud "udpong, native" preloaded timeout 60 udpong -s "$LAB_B" -S 256 -C 10000
	check_mostly_ud "sockperf ping-pong" timed sockperf ping-pong -i "$LAB_B" -p 11111
	check_mostly_ud "iperf3 -u" timed iperf3 -c "$LAB_B" -u -l 1000 -b 4M
}

# handshake NAME PORT
handshake() {
	local -x RS_HANDSHAKE=$1 RS_PROMOTE_AFTER=50
	local port=$2 before
	check_rdma "$1, IPv6" 600 on_ud "$peer" ride "$port" 300 900 "$LAB_B6"
	check "$1, a restarted peer is reached within two seconds" on_ud "$peer" restart "$port" "$LAB_B"
	[[ -z $real_device ]] || return 0

	before=$(LAB_DEVICE=rxe1 rdma_packets)
	check_rdma "$1, one socket on two devices" 600 on_ud "$peer" ride "$port" 300 64 "$LAB_B" 10.78.0.2
	check_at_least "$1, the second device's packets" 600 $(($(LAB_DEVICE=rxe1 rdma_packets) - before))
	check "$1, datagrams above the path MTU" on_ud "$peer" talk "$port" 20 2000 10.78.0.2
	ip route add "$LAB_B" dev "$LAB_NETDEV" mtu 1500
	check "$1, datagrams above the route's MTU" on_ud "$peer" talk "$port" 20 2000 "$LAB_B"
	ip route del "$LAB_B"
	check "$1, iWARP" preloaded "$peer" stay "$port" 10.79.0.2 no_ud
	check "$1, device removed and added again" on_ud "$peer" outage "$port" 10.78.0.2 \
		"timeout 20 rdma link del rxe1" "rdma link add rxe1 type rxe netdev extra1"
}

plain_peers() {
	local -x RS_PROMOTE_AFTER=50
	local kib descriptors
	check "a plain server" preloaded "$peer" stay $plain_port "$LAB_B" peer_silent
	check "a plain client" "$peer" talk $auto_port 1200 64 "$LAB_B"
	check "datagrams of 60,000 bytes" on_ud "$peer" talk $eager_port 20 60000 "$LAB_B"
	read -r kib descriptors < <("$peer" flood $eager_port "$LAB_B" 2000)
	check_at_most "KiB that 2,000 sources add" 512 "$kib"
	check_at_most "descriptors that they add" 8 "$descriptors"
	[[ -z $real_device ]] || return 0
	check_at_most "ms until a new firewall rule holds" 5000 "$(on_ud "$peer" wall $eager_port "$LAB_B" \
		"nft 'table inet wall { chain in { type filter hook input priority 0; udp sport $eager_port drop; }; }'")"
}

conformance() {
	check_rdma "the UDP conformance cases" 200 on_ud RS_VIA=rdma RS_PROMOTE_AFTER=0 \
		RSTEST_ADDRESS="$LAB_A" RSTEST_ADDRESS6="$LAB_A6" "$build_dir/tests/conformance/conformance" '[udp]'
}

client() {
	local part
	add_devices 1
	lab_await ready
	for part; do
		$part
	done
}

(($#)) || set -- conformance programs "handshake auto $auto_port" "handshake native $native_port" plain_peers
lab_run --peer servers client "$@"

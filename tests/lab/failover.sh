#!/usr/bin/env bash
# One stream between two hosts, under verified duplex load, while RoCE fails in each way in turn.
# Under auto it goes on over TCP and is promoted again. Under native it is reset. Last, a port goes
# down under a stream within one host.
# shellcheck source=tests/lab/rc_lib.sh
source "$(dirname "$0")/rc_lib.sh"
need_guests
need nft rdma

# shellcheck disable=SC2119 # It has no filter.
break_drop() { drop_roce; }
mend_drop() { pass_roce; }

# It returns only when every process has let go of the device.
break_removal() { timeout 60 rdma link del "$LAB_DEVICE"; }
mend_removal() { rdma link add "$LAB_DEVICE" type rxe netdev "$LAB_NETDEV"; }

# start NAME PORT [VARIABLE=VALUE...]: sets `stream` to its state file's name, and `pid`.
start() {
	if [[ $LAB_HOST == b ]]; then
		stream=$1.1
		duplex "$1" serve "$LAB_B" "${@:2}"
		pid=$!
		if [[ $1 == native* ]]; then await_port rdma "$2"; else await_port "$2"; fi
		meet "listening-$1"
	else
		stream=$1
		meet "listening-$1"
		duplex "$1" dial "$LAB_B" "${@:2}"
		pid=$!
	fi
	flows "$1 is on RC" "$stream" rc
}

is_past_pause() { state "$1" && [[ $reason != paused ]]; }

# names_outage WHAT NAME: also once the search for a new lane has begun.
names_outage() {
	await is_past_pause "$2" && sleep 1 && state "$2"
	check_equal "$1: the reason names the outage" lane_failed "$reason"
}

tenths() { echo $((${EPOCHREALTIME/./} / 100000)); }

# survives FAULT HOSTS [native]: with `native`, a native stream meets the same fault.
survives() {
	local what="$1 on $2" began port=$((7100 + ++round)) auto=$stream auto_pid=$pid
	[[ -z ${3:-} ]] || start "native$round" $port RS_HANDSHAKE=native RS_REQUIRE=1
	meet "break-$round"
	began=$(tenths)
	[[ $2 != *$LAB_HOST* ]] || check "$what" "break_$1"
	if [[ -n ${3:-} ]]; then
		ends "$what: the native stream is reset" "$stream" ECONNRESET
		echo "     after $((($(tenths) - began) * 100)) ms"
		[[ $LAB_HOST == a ]] || kill "$pid"
		stream=$auto pid=$auto_pid
	fi
	await is_on "$stream" kernel
	echo "     on TCP after $((($(tenths) - began) * 100)) ms"
	flows "$what: the stream goes on over TCP" "$stream" kernel
	[[ $what != "drop on a" ]] || names_outage "$what" "$stream"
	meet "mend-$round"
	[[ $2 != *$LAB_HOST* ]] || check "$what is undone" "mend_$1"
	began=$(tenths)
	flows "$what: it is promoted again" "$stream" rc
	echo "     after $((($(tenths) - began) * 100)) ms"
}

# With both ends on this host, whose TCP does not need the interface that goes down.
survives_port_down() {
	local server client
	duplex port-server serve "$LAB_A" 7200 RS_VIA=rdma
	server=$!
	await_port 7200
	duplex port-client dial "$LAB_A" 7200 RS_VIA=rdma
	client=$!
	flows "a stream within one host is on RC" port-client rc
	check "port down" ip link set "$LAB_NETDEV" down
	flows "port down: the stream goes on over TCP" port-client kernel
	check "port down is undone" ip link set "$LAB_NETDEV" up
	# Soft-RoCE's CM queue pair dies of the send errors, and only a new device has another.
	check "port down: the device is removed" break_removal
	check "port down: the device is added" mend_removal
	flows "port down: it is promoted again" port-client rc
	kill "$client"
	ends "port down: the server ends cleanly" port-server.1 finished
	local server_sent=$sent server_received=$received
	ends "port down: the client ends cleanly" port-client finished
	check_equal "port down: every byte arrived" "$server_sent $server_received" "$received $sent"
	kill "$server"
}

host() {
	round=0
	start auto 7100
	survives removal a native
	survives removal b
	survives removal ab
	survives drop a native
	survives drop ab
	meet finish
	[[ $LAB_HOST == b ]] || kill "$pid"
	nothing_lost "$stream"
	meet over
	[[ $LAB_HOST == b ]] || survives_port_down
}

lab_run --timeout 800 --peer host host

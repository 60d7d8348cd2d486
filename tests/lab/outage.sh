#!/usr/bin/env bash
# Programs close, exit, exec and hand over RC connections while the peer is stopped, or unreachable,
# for 30 s. Nothing is lost or reset, and only a busy daemon's parent waits for the peer.
# shellcheck source=tests/lab/rc_lib.sh
source "$(dirname "$0")/rc_lib.sh"
need_guests
need nft

peer=(env LD_PRELOAD="$library" RS_PROMOTE_AFTER=0 RSTEST_PATH=rc "$build_dir/tests/lab/outage-peer")

break_stopped() { kill -STOP -- "-$server"; }
mend_stopped() { kill -CONT -- "-$server"; }
break_unreachable() {
	nft 'add table inet lab; add chain inet lab in { type filter hook input priority 0; policy drop; }'
}
mend_unreachable() { nft delete table inet lab; }

# serve FAULT PORT
serve() {
	setsid "${peer[@]}" serve "$LAB_B" "$2" &
	local server=$!
	await_port "$2"
	meet "listening-$1"
	meet "ready-$1"
	"break_$1"
	local until=$((SECONDS + 30))
	meet "broken-$1"
	meet "left-$1"
	((SECONDS >= until)) || sleep $((until - SECONDS))
	"mend_$1"
	if wait "$server"; then ok "$1: every byte arrives, then EOF"; else fail "$1: the server"; fi
	meet "over-$1"
}

# leave FAULT PORT
leave() {
	local word=''
	meet "listening-$1"
	local output client
	exec {output}< <(lab_await "broken-$1-b" | "${peer[@]}" dial "$LAB_B" "$2")
	client=$!
	read -r word <&"$output"
	check_equal "$1: the connections are on RC" ready "$word"
	# Only an idle lane can be handed to a blind holder with no word from the peer's host.
	[[ $1 == stopped ]] || sleep 3
	meet "ready-$1"
	meet "broken-$1"
	read -r word <&"$output"
	check_equal "$1: no call waits for the peer" left "$word"
	meet "left-$1"
	if wait "$client"; then ok "$1: the connections go on"; else fail "$1: the client"; fi
	meet "over-$1"
}

host() {
	local role=leave
	[[ $LAB_HOST == a ]] || role=serve
	"$role" stopped 7100
	"$role" unreachable 7101
}

lab_run --timeout 500 --peer host host

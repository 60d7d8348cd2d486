#!/usr/bin/env bash
# rsocket-run --check and rsocket-stat on a host that has an RDMA device.
# shellcheck source=tests/lab/lib.sh
source "$(dirname "$0")/lib.sh"
need_guests
need socat

run=$build_dir/scripts/rsocket-run

# says PATTERN COMMAND...
says() {
	local text
	text=$("${@:2}") && echo "$text" && grep -Eq "$1" <<<"$text"
}

shows() { says "$1" "$build_dir/tools/rsocket-stat" >/dev/null; }

has_packets() { (($(rdma_packets) >= $1)); }

# feed_until LOG WORDS: a search takes as long as the machine makes it.
feed_until() {
	local deadline=$((SECONDS + 60))
	while head -c 4000000 /dev/zero && ((SECONDS < deadline)); do
		! grep -Eqs "$2" "$1" || break
	done
}

# stream HANDSHAKE PORT [LAUNCHER...]
stream() {
	"$run" --via rdma --handshake "$1" socat -u "TCP-LISTEN:$2" OPEN:/dev/null &
	local server=$! client before
	await_port "$2"
	before=$(rdma_packets)
	"${@:3}" "$run" --via rdma --handshake "$1" socat -u OPEN:/dev/zero "TCP:$LAB_A:$2" &
	client=$!
	check "$1: the client is on rc" await shows "^$client +socat .* $LAB_A:$2 +rc(/kernel)? +[0-9.]+ MiB"
	check "$1: the device moves its packets" await has_packets $((before + 200))
	kill "$client" "$server"
	wait
}

# lacking PATH PORT WORDS: a stream on a host without it. A guest's files are its own copy.
lacking() {
	local log=$LAB_OUT/log-$2 errors
	mv "$1" "$1.away"
	socat -u "TCP-LISTEN:$2" OPEN:/dev/null &
	await_port "$2"
	errors=$(feed_until "$log" "$3" | RS_LOG_FILE=$log "$run" -v --via rdma --promote-after 0 \
		socat -u - "TCP:$LAB_A:$2" 2>&1)
	check_equal "without $1, a stream works" 0 $?
	check_equal "without $1, nothing is printed" "" "$errors"
	check "without $1, the log says so" says "$3" cat "$log"
	mv "$1.away" "$1"
}

slim_hosts() {
	local providers missing="libraries are not installed"
	providers=/usr/lib/$(uname -m)-linux-gnu/libibverbs
	lacking /etc/libibverbs.d 7003 "$missing"
	lacking "$providers" 7004 "$missing"
	lacking "$providers"/librxe-*.so 7005 "$missing"
	lacking "$providers"/libsiw-*.so 7006 "couldn't load driver 'libsiw"
}

host() {
	check "an active port" says "rxe0 port 1 +ACTIVE, RoCE on eth0" "$run" --check
	check "nothing is wrong" says "No problem found" "$run" --via rdma --check
	stream auto 7001
	stream native 7002
	# The capability, and not the user, lifts the limit on pinned memory.
	stream auto 7007 prlimit --memlock=0 setpriv --reuid 65534 --regid 65534 --clear-groups \
		--inh-caps +ipc_lock --ambient-caps +ipc_lock
	check "the off switch, and rules by port" env LAB_A="$LAB_A" BUILD_DIR="$build_dir" \
		/usr/bin/python3 -B "$source_dir/tests/lab/control_cases.py"
	slim_hosts

	ip link set eth0 down
	chmod 0 /dev/infiniband/rdma_cm
	local report
	report=$(prlimit --memlock=65536 setpriv --bounding-set=-all --inh-caps=-all "$run" --via rdma --check)
	check_equal "a host's problems are no error" 0 $?
	for words in "ip link set eth0 up" "rdma_cm cannot be opened" "64.0 KiB of pinned" "no port is usable"; do
		check "reported: $words" says "$words" echo "$report"
	done
}

lab_run --timeout 400 host

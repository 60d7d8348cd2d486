#!/usr/bin/env bash
# rc.sh [PART...]: the RC lane under auto, on both fabrics, and native streams with bad peers.
# shellcheck source=tests/lab/rc_lib.sh
source "$(dirname "$0")/rc_lib.sh"
need rdma rstream

pinned_kib() { awk '$1 == "VmPin:" {print $2}' "/proc/$1/status"; }
pins_much() { (($(pinned_kib "$1") >= 256)); }
pins_little() { (($(pinned_kib "$1") <= 16)); }
threads() { awk '$1 == "Threads:" {print $2}' "/proc/$1/status"; }
has_one_thread() { [[ $(threads "$1") == 1 ]]; }

is_silent() {
	local before
	before=$(rdma_packets)
	sleep 1.2
	(($(rdma_packets) == before))
}

# finishes PID CLIENT SERVER: on one host.
finishes() {
	local expected
	kill "$1"
	ends "$2 ends cleanly" "$2" finished
	expected="$sent $received"
	ends "$3 ends cleanly" "$3" finished
	check_equal "every byte of $2 arrived" "$expected" "$received $sent"
}

idles() {
	local server client
	duplex idle serve-mixed "$LAB_A6" 7001 RS_VIA=rdma
	server=$!
	await_port 7001
	duplex idler dial "$LAB_A6" 7001 RS_VIA=rdma
	client=$!
	flows "an IPv6 stream is promoted within one host" idler "$(lane_name)"
	await pins_much "$client" && ok "a busy lane has grown"
	kill -USR1 "$server" "$client"
	await pins_little "$client" && ok "an idle lane pins $(pinned_kib "$client") KiB"
	if [[ $LAB_FABRIC == rxe ]]; then await is_silent && ok "an idle lane sends nothing"; fi
	kill -USR1 "$server" "$client"
	flows "it wakes again" idler "$(lane_name)"
	duplex second dial "$LAB_A6" 7001 RS_VIA=rdma
	flows "a child of a process that uses the device gets a lane too" idle.2 "$(lane_name)"
	finishes $! second idle.2
	finishes "$client" idler idle.1
	await has_one_thread "$server" && ok "the service thread ends with the last lane"
	check_equal "nothing stays pinned or open" "0 0" \
		"$(pinned_kib "$server") $(find "/proc/$server/fd" -lname '*infiniband*' | wc -l)"
	kill "$server"
}

# A child has no capability, so the limit binds it.
short_of_pinned_memory() {
	local server client
	ulimit -Sl "$1"
	duplex "short$1" serve-forked 127.0.0.1 "$2" RS_VIA=rdma
	server=$!
	ulimit -Sl hard
	await_port "$2"
	duplex "beggar$1" dial 127.0.0.1 "$2" RS_VIA=rdma
	client=$!
	if [[ $3 == kernel ]]; then await has_reason "short$1.1" no_pinned_memory; fi
	flows "with $1 KiB to pin, a loopback stream takes the $3 path" "beggar$1" "$3"
	finishes "$client" "beggar$1" "short$1.1"
	kill "$server"
}

has_reason() { state "$1" && [[ $reason == "$2" ]]; }

# holdings PID: the queue pairs and CM identifiers on this host, and its descriptors. Not counted
# are a state file, and the eventfd that a thread gets when it first needs one.
holdings() {
	echo "$(rdma resource show qp | grep -c 'type RC') $(rdma resource show cm_id | wc -l)" \
		"$(find "/proc/$1/fd" -lname '?*' ! -lname "$states/*" ! -lname '*eventfd*' | wc -l)"
}
holds() { [[ $(holdings "$1") == "$2" ]]; }

bad_peers() {
	local server client fault before number=1 native=(RS_HANDSHAKE=native RS_REQUIRE=1 RS_RQ_SIZE=16)
	duplex victim serve "$LAB_A" 7004 "${native[@]}"
	server=$!
	await_port rdma 7004
	duplex bystander dial "$LAB_A" 7004 "${native[@]}"
	client=$!
	await has_reached bystander received 1
	kill -USR1 "$client"
	before=$(holdings "$server")
	check_at_least "queue pairs before a flood" 2 "${before%% *}"
	check "a flood of bad requests" "$build_dir/tests/lab/rc-bad-peer" "$LAB_A" 7004 "$server" flood
	await holds "$server" "$before"
	check_equal "it leaves the listener as it was" "$before" "$(holdings "$server")"
	for fault in hello-{version,credits,slots,buffer} none count limit slot reach overrun lying-key; do
		check "a peer with the fault '$fault'" \
			"$build_dir/tests/lab/rc-bad-peer" "$LAB_A" 7004 "$server" "$fault"
		[[ $fault != hello-* ]] || continue
		number=$((number + 1))
		await has_ended victim."$number"
		check_equal "its connection is reset" ECONNRESET "$how"
	done
	check "a key is useless on another connection" \
		"$build_dir/tests/lab/rc-bad-peer" "$LAB_A" 7004 "$server" other-key
	flows "another connection carries on" bystander rc
	finishes "$client" bystander victim.1
	kill "$server"
}

# yields_with PORT [POLLING_TIME]: sets yields to those that the two ends of a ping-pong make.
yields_with() {
	local events=/sys/kernel/tracing config=/tmp/config-$1
	local rstream=(preloaded RS_REQUIRE=1 RS_CONFIG_DIR="$config" rstream -p "$1" -T b -S 64 -C 1 -I 300)
	mkdir "$config"
	(($# == 1)) || echo "$2" >"$config/polling_time"
	: >"$events/trace"
	echo 1 >"$events/events/syscalls/sys_enter_sched_yield/enable"
	"${rstream[@]}" >/dev/null &
	await_port rdma "$1"
	check "a ping-pong with polling_time ${2:-unset}" "${rstream[@]}" -s "$LAB_A"
	wait $!
	echo 0 >"$events/events/syscalls/sys_enter_sched_yield/enable"
	yields=$(grep -c sys_sched_yield "$events/trace")
}

yields_to_the_device() {
	local yields
	mount -t tracefs none /sys/kernel/tracing
	yields_with 7007
	check_at_least "waiters yield to a soft device" 1 "$yields"
	yields_with 7008 0
	check_equal "told not to spin, they never do" 0 "$yields"
}

# The kernel numbers completion queues in turn, and each of our queue pairs has one.
newest_queue() { queue=$(rdma resource show cq | awk '{print $4}' | sort -n | tail -1) && [[ -n $queue ]]; }

# On iWARP a search takes 3 s, and dials seven times.
refused_dials() {
	local server client queue first start most
	duplex eager serve "$LAB_A" 7010 RS_VIA=rdma RS_PROMOTE_AFTER=0
	server=$!
	await_port 7010
	duplex plain dial "$LAB_A" 7010 RS_VIA=none
	await newest_queue
	first=$queue start=$SECONDS
	sleep 7
	finishes $! plain eager.1
	# Its threshold is seconds away.
	duplex late dial "$LAB_A" 7010 RS_VIA=rdma RS_PROMOTE_AFTER=5000
	client=$!
	await state eager.2
	kill -STOP "$client"
	await has_reason eager.2 rdma_refused
	# The lane's two ends, and one more if the server has had time to forget the host.
	most=$((SECONDS - start < 30 ? 2 : 3))
	kill -CONT "$client"
	flows "a client that listens after the first search gets a lane" late iwarp
	await newest_queue
	check "a host's refusals cost one queue pair" test $((queue - first)) -le "$most"
	finishes "$client" late eager.2
	kill "$server"
}

one_host() {
	idles
	if [[ -z ${RDMA_TEST_DEVICE:-} ]]; then
		yields_to_the_device
	else
		echo "SKIP yielding: it needs the lab's soft device, and its kernel's tracing"
	fi
	if [[ $LAB_FABRIC == siw ]]; then
		refused_dials
		return
	fi
	short_of_pinned_memory 0 7002 kernel
	short_of_pinned_memory 64 7009 kernel
	short_of_pinned_memory 512 7003 rc
	bad_peers
}

# Soft-iWARP is TCP, and has no counters; there the lane's own count has to do.
forking_server() {
	local asked=()
	[[ $LAB_FABRIC == rxe ]] || asked=('RS_VIA=shm,rdma')
	duplex plain serve "$LAB_B" 7006
	duplex worker serve-forked "$LAB_B" 7005 "${asked[@]}"
	await_port 7005
	await_port 7006
	meet listening
	flows "an unprivileged worker's stream is promoted" worker.1 "$(lane_name)"
	meet first
	nothing_lost worker.1
	meet over
}

# A reader that the machine holds up is paused, and TCP then carries its backlog.
moves_without_tcp() {
	local packets segments
	packets=$(rdma_packets) segments=$(kernel_counter Tcp InSegs)
	state "$1"
	await has_reached "$1" by_lane $((by_lane + 1048576)) &&
		(($(rdma_packets) - packets >= 256 && $(kernel_counter Tcp InSegs) == segments))
}

client() {
	local asked=() pid
	[[ $LAB_FABRIC == rxe ]] || asked=('RS_VIA=shm,rdma')
	meet listening
	# As at a switch whose MTU is below the interfaces'.
	[[ $LAB_FABRIC != rxe || -n ${RDMA_TEST_DEVICE:-} ]] || drop_roce meta length '>' 1500
	duplex worker dial "$LAB_B" 7005 "${asked[@]}"
	pid=$!
	flows "a stream between two hosts is promoted" worker "$(lane_name)"
	if [[ $LAB_FABRIC == rxe ]]; then
		await moves_without_tcp worker && ok "the device moves a MiB, and TCP nothing"
	fi
	meet first
	kill "$pid"
	nothing_lost worker
	if [[ $LAB_FABRIC == siw ]]; then
		duplex unasked dial "$LAB_B" 7006
		await has_reason unasked iwarp_not_asked && flows "iWARP is not used unasked" unasked kernel
	fi
	meet over
}

status=0
(($#)) || set -- rxe-1 siw-1 rxe-2 siw-2
for part; do
	case $part in
	*-1) lab_run --fabric "${part%-1}" --timeout 400 one_host ;;
	*-2) lab_run --fabric "${part%-2}" --timeout 400 --peer forking_server client ;;
	esac || status=1
done
exit $status

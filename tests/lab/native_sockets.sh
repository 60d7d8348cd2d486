#!/usr/bin/env bash
# One host: socket semantics, the r* API, and transfers with rdma-core's rsockets.
# usage: native_sockets.sh rxe|siw [FUNCTION...]
# shellcheck source=tests/lab/native_lib.sh
source "$(dirname "$0")/native_lib.sh"
need rstream riostream rcopy rdma socat
port=7000

cases() {
	local path=rc
	[[ $LAB_FABRIC == rxe ]] || path=iwarp
	check_native "socket cases" 1000 ours_or_tcp EXPECTED_PATH=$path \
		PYTHONPATH="$source_dir/tests/lab" /usr/bin/python3 -BS -W ignore -m unittest -v \
		native_stream_cases native_process_cases native_api_cases native_datagram_cases
}

# both_ends NAME PACKETS SERVER CLIENT: two commands, in which PORT stands for a fresh port.
both_ends() {
	local server log
	log=$(mktemp)
	((++port))
	${3//PORT/$port} >"$log" 2>&1 &
	server=$!
	await_port "${awaited:-rdma}" $port
	# shellcheck disable=SC2086
	check_native "$1" "$2" ${4//PORT/$port}
	wait $server || fail "$1: the server failed" || cat "$log"
}

transfers() {
	local ends server client
	for ends in "ours ours $LAB_A6" "ours debian $LAB_A" "debian ours $LAB_A"; do
		read -r server client address <<<"$ends"
		both_ends "$client to $server" 500 "$server $transfer serve $address PORT 1" \
			"$client $transfer bulk $address PORT 3000000"
	done
}

# Over 65,536 messages each way, so that both ends' 16-bit credits wrap.
credits() {
	local log=/tmp/credits-$$
	both_ends "credits wrap with debian" 132000 "debian $transfer serve $LAB_A PORT 1" \
		"ours RS_LOG=debug RS_LOG_FILE=$log $transfer volley $LAB_A PORT 9600"
	check_at_least "our doorbells" 65537 "$(grep -oP 'doorbells=\K\d+' $log)"
	rm -f $log
}

tools() {
	local ends server client options own file=/tmp/rcopy-$$
	head -c 1000000 /dev/urandom >$file
	for ends in "ours linked" "linked ours"; do
		read -r server client <<<"$ends"
		for options in "rstream -T v -T a" "rstream -T v -T b" "riostream -T v -T b"; do
			options+=" -S 20000 -C 10 -I 3 -p PORT"
			# rdma-core polls as hung up once its peer has closed, with bytes still unread, and
			# rstream gives up at that. So its client, which reads last, must not poll.
			own=$options
			[[ $client == ours ]] || own=${options/-T a/-T b}
			both_ends "${options%% -S*}, $client to $server" 200 "$server $options" \
				"$client $own -s $LAB_A"
		done
		((++port))
		$server rcopy -p $port >/dev/null &
		await_port rdma $port
		check_native "rcopy, $client to $server" 200 "$client" rcopy $file "$LAB_A:$file.$port" -p $port
		check "rcopy's file arrives" cmp $file $file.$port
		end_job $!
	done
	rm -f $file $file.*
	both_ends "the example" 2 "linked $build_dir/examples/direct-write receive $LAB_A PORT" \
		"linked $build_dir/examples/direct-write send $LAB_A PORT"
	[[ $LAB_FABRIC == rxe ]] || return 0
	options="rstream -f gid -T v -T b -S 20000 -C 10 -I 3 -p PORT"
	both_ends "rstream -f gid" 200 "ours $options -b ::ffff:$LAB_A" "ours $options -s ::ffff:$LAB_A"
}

fork_mode() {
	local ends server client awaited=tcp
	# On iWARP the TCP listener holds the port, and rdma-core's client would wait for ever.
	local pairs=("ours ours")
	[[ $LAB_FABRIC == siw ]] || pairs+=("ours debian" "debian ours")
	for ends in "${pairs[@]}"; do
		read -r server client <<<"$ends"
		both_ends "fork mode, $client to $server" 200 \
			"$server RDMAV_FORK_SAFE=1 $transfer fork-serve 0.0.0.0 PORT 1" \
			"$client RDMAV_FORK_SAFE=1 $transfer bulk $LAB_A PORT 1000000"
	done
	[[ $LAB_FABRIC == rxe ]] || return 0
	both_ends "fork mode gives up on a plain server" 0 "linked $transfer serve 0.0.0.0 PORT 1" \
		"ours RDMAV_FORK_SAFE=1 $transfer bulk $LAB_A PORT 1000"
}

# A stand-in for it, which notes a call and hangs up. rdma-core's own rsockets make one.
ibacm() {
	local client called=/tmp/ibacm-called-$$ daemon
	[[ $LAB_FABRIC == rxe && -z ${RDMA_TEST_DEVICE:-} ]] || return 0
	socat -t 0 UNIX-LISTEN:/run/ibacm.sock,fork "SYSTEM:touch $called" &
	daemon=$!
	await test -e /run/ibacm.sock
	for client in ours debian; do
		check "ibacm has no call before $client dials" test ! -e $called
		both_ends "$client dials beside ibacm" 2 "ours $transfer serve $LAB_A PORT 1" \
			"$client $transfer bulk $LAB_A PORT 1000"
	done
	check "ibacm would have noticed" test -e $called
	kill $daemon
}

run_all() {
	for part; do
		"$part"
		echo "     $part: done at $SECONDS s"
	done
}

fabric=$1
shift
(($#)) || set -- cases transfers credits tools fork_mode ibacm
lab_run --fabric "$fabric" run_all "$@"

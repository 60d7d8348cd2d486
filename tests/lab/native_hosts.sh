#!/usr/bin/env bash
# Two hosts: transfers with rdma-core's preload, real programs, and a link that dies. To save a
# boot, rsocket-fabric looks at each state of the link.
# usage: native_hosts.sh rxe|siw
# shellcheck source=tests/lab/native_lib.sh
source "$(dirname "$0")/native_lib.sh"
need ss iperf3 sockperf socat nc redis-server redis-benchmark redis-cli rdma nft

serve_programs() {
	ours iperf3 -s -p 7010 >/dev/null &
	ours sockperf server --tcp -i "$LAB_B" -p 7011 >/dev/null &
	ours socat -t 60 TCP-LISTEN:7012 EXEC:sha256sum &
	ours nc -l "$LAB_B" 7013 >"$LAB_OUT/nc" &
	ours redis-server --port 7014 --bind "$LAB_B" --protected-mode no --save '' >/dev/null &
	for port in 7010 7011 7012 7013 7014; do await_port rdma $port; done
}

# says PATTERN COMMAND...
says() {
	local output
	output=$("${@:2}") && echo "$output" && grep -q "$1" <<<"$output"
}

use_programs() {
	local file=/tmp/native-$$ segments
	head -c 2000000 /dev/urandom >$file
	segments=$(kernel_counter Tcp OutSegs)
	check_rdma iperf3 1000 ours iperf3 -c "$LAB_B" -p 7010 -n 8M -P 2
	check_rdma sockperf 20 says 'dropped messages = 0' \
		ours sockperf ping-pong --tcp -i "$LAB_B" -p 7011 -t 1 --data-integrity
	check_rdma socat 400 says "$(sha256sum <$file)" ours socat -t 60 "OPEN:$file!!-" "TCP:$LAB_B:7012"
	check_rdma nc 400 ours nc -N "$LAB_B" 7013 <$file
	check "nc's file arrives" await cmp -s $file "$LAB_OUT/nc"
	check_rdma redis-benchmark 100 ours redis-benchmark -h "$LAB_B" -p 7014 -t incr -n 1000 -c 5 -q
	check_equal "Redis counted each request" 1000 \
		"$(ours redis-cli -h "$LAB_B" -p 7014 get counter:__rand_int__)"
	[[ -n ${RDMA_TEST_DEVICE:-} ]] ||
		check_equal "TCP carried nothing" "$segments" "$(kernel_counter Tcp OutSegs)"
	rm $file
}

# ends_in_reset NAME PORT COMMAND...: COMMAND breaks a transfer, whose receiver sends no data.
ends_in_reset() {
	local before start
	before=$(kernel_counter IpExt OutOctets)
	ours "$transfer" bulk "$LAB_B" "$2" 100000000000 2>"$LAB_OUT/sender-$2" &
	await more_octets_than $((before + 500000))
	start=$SECONDS
	"${@:3}"
	wait $!
	check "$1 resets the sender" grep 'Connection reset' "$LAB_OUT/sender-$2"
	lab_await "ended-$2"
	check "$1 resets the receiver ($((SECONDS - start)) s)" \
		grep 'Connection reset' "$LAB_OUT/receiver-$2"
}
more_octets_than() { (($(kernel_counter IpExt OutOctets) > $1)); }

# Listeners that TCP would not let the other host reach, and one that it would.
serve_confined() {
	local port=7020 how
	for how in 4-LISTEN:%s,bind=127.0.0.1 '6-LISTEN:%s,bind=[::1]' 6-LISTEN:%s,ipv6only=1 \
		4-LISTEN:%s,so-bindtodevice=lo "4-LISTEN:%s,so-bindtodevice=$LAB_NETDEV"; do
		ours socat -u OPEN:/etc/passwd "TCP${how/\%s/$port}" &
		await_port rdma $((port++))
	done
}

is_refused() { says 'Connection refused' cat <(ours socat -u "TCP:$1" - 2>&1); }

# The kernel gives up on ARP after 0.3 s, and the other host is heard only later.
dial_late_neighbour() {
	local retry=/proc/sys/net/ipv4/neigh/$LAB_NETDEV/retrans_time_ms
	echo 100 >"$retry"
	nft 'add table arp lab; add chain arp lab in { type filter hook input priority 0; policy drop; }'
	ip neigh flush dev "$LAB_NETDEV"
	check "a dial finds a neighbour that answers late" is_refused "$LAB_B:7019" &
	await grep -q "^$LAB_B " /proc/net/arp
	sleep 1
	echo 1000 >"$retry"
	nft delete table arp lab
	wait $!
}

# Each second listener is the one that the kernel prefers. The last tells a client its address.
serve_rivals() {
	local pair port=7025
	for pair in "4-LISTEN:%s 4-LISTEN:%s,bind=$LAB_B" '6-LISTEN:%s,ipv6only=0 4-LISTEN:%s'; do
		pair=${pair//\%s/$port}
		ours_or_tcp socat -U "TCP${pair% *},so-reuseport" 'EXEC:echo first' &
		await_port rdma $port
		ours_or_tcp socat -U "TCP${pair#* },so-reuseport" 'EXEC:echo second' &
		await has_two_listeners $((port++))
	done
	ours_or_tcp python3 -c 'import socket
listener = socket.create_server(("::", 7027), family=socket.AF_INET6)
while True:
    connection, source = listener.accept()
    connection.sendall(source[0].encode())
    connection.close()' &
	await_port rdma 7027
}
has_two_listeners() { (($(ss -Hltn "sport = $1" | wc -l) == 2)); }

dial_rivals() {
	check_equal "an exact address is preferred" second "$(ours_or_tcp socat -u "TCP:$LAB_B:7025" -)"
	check_equal "IPv4 is preferred" second "$(ours_or_tcp socat -u "TCP:$LAB_B:7026" -)"
}

# The CM would take the first address of the interface, which is the newest.
dial_by_device() {
	local target="TCP6:[$LAB_B6]:7027,so-bindtodevice=$LAB_NETDEV" spare=fd77::11/64
	ip address add $spare dev "$LAB_NETDEV" nodad preferred_lft 0
	check_equal "the kernel's source address by a device" "$LAB_A6" "$(socat -u "$target" -)"
	check_equal "ours is the same" "$LAB_A6" "$(ours socat -u "$target" -)"
	ip address del $spare dev "$LAB_NETDEV"
	check "a dial from the v4-mapped wildcard cannot go by IPv6" says 'family not supported' \
		cat <(ours socat -u "TCP6:[$LAB_B6]:7027,bind=[::ffff:0.0.0.0]" - 2>&1)
}

# Soft-iWARP resets one connection in ten to rdma-core's server, whoever dials, because that server
# sends right behind its MPA reply. It then exits, so each try needs another.
debian_ports=(7002)
[[ $1 == rxe ]] || debian_ports+=(7005 7006 7007 7008)

dial_debian() {
	local port output
	for port in "${debian_ports[@]}"; do
		output=$(ours "$transfer" bulk "$LAB_B" "$port" 3000000 2>&1) && return
		echo "$output"
		[[ $output == *connect*'Connection refused'* ]] || break
	done
	return 1
}

dial_confined() {
	local target
	for target in "$LAB_B:7020" "[$LAB_B6]:7021" "$LAB_B:7022" "$LAB_B:7023"; do
		check "a bind keeps $target from another host" is_refused "$target"
	done
	check "a bind to the device admits it" grep root \
		<(ours socat -u "TCP:$LAB_B:7024,so-bindtodevice=$LAB_NETDEV" -)
}

fabric=$build_dir/tools/rsocket-fabric

serve_checks() {
	local port
	for port; do
		{
			"$fabric" --port "$port" >"$LAB_OUT/fabric-$port"
			echo "status $?" >>"$LAB_OUT/fabric-$port"
		} &
		await_port "$port"
	done
}

# fabric_says NAME PORT STATUS PATTERN [OPTION...]: both hosts print it, and end with STATUS.
fabric_says() {
	local report status=0
	report=$("$fabric" --port "$2" --time 0.2 "${@:5}" "$LAB_B") || status=$?
	echo "$report"
	check_equal "$1: rsocket-fabric's status" "$3" "$status"
	check "$1: its report" grep -Ez "$4" <<<"$report"
	await grep -q ^status "$LAB_OUT/fabric-$2"
	check_equal "$1: the other host's report" "$report"$'\n'"status $3" "$(sed 1d "$LAB_OUT/fabric-$2")"
}

check_working_fabric() {
	local lane=rc before
	[[ $LAB_FABRIC == rxe ]] || lane=iwarp
	[[ $lane == iwarp ]] || before=$(rdma_packets)
	fabric_says "a working fabric" 7030 0 "are on $lane.*verify +ok.*MB/s.*The fabric works" --wait 100
	[[ $lane == iwarp ]] || check_at_least "its device packets" 2500 $(($(rdma_packets) - before))
}

host_b() {
	ours "$transfer" serve :: 7001 2 &
	for port in "${debian_ports[@]}"; do
		debian "$transfer" serve 0.0.0.0 "$port" 1 &
	done
	for port in 7003 7004; do
		{ ours "$transfer" serve 0.0.0.0 $port 1 2>"$LAB_OUT/receiver-$port" || lab_signal ended-$port; } &
	done
	for port in 7001 7003 7004 "${debian_ports[@]}"; do await_port rdma "$port"; done
	serve_confined
	[[ $LAB_FABRIC == siw ]] || serve_rivals
	[[ $LAB_FABRIC == siw ]] || serve_programs
	serve_checks 7030 7031
	[[ $LAB_FABRIC == siw ]] || serve_checks 7032
	lab_signal ready
	wait
}

host_a() {
	lab_await ready
	[[ -n ${RDMA_TEST_DEVICE:-} || $LAB_FABRIC == siw ]] || dial_late_neighbour
	dial_confined
	[[ $LAB_FABRIC == siw ]] || dial_rivals
	[[ -n ${RDMA_TEST_DEVICE:-} || $LAB_FABRIC == siw ]] || dial_by_device
	check_native "ours to ours, IPv6" 1000 ours "$transfer" bulk "$LAB_B6" 7001 6000000
	check_native "debian to ours" 1000 debian "$transfer" bulk "$LAB_B" 7001 3000000
	check_native "ours to debian" 1000 dial_debian
	[[ $LAB_FABRIC == siw ]] || use_programs
	check_working_fabric
	[[ -z ${RDMA_TEST_DEVICE:-} ]] || return 0
	if [[ $LAB_FABRIC == rxe ]]; then
		ends_in_reset "losing every packet" 7003 drop_roce
		fabric_says "losing every packet" 7032 1 "promote +FAILED.*remedy.*4791" --wait 8
		pass_roce
	fi
	ends_in_reset "removing the device" 7004 timeout 60 rdma link del "$LAB_DEVICE"
	fabric_says "no device" 7031 1 "promote +FAILED: on $LAB_A, .*no_rdma_device.*remedy"
}

lab_run --fabric "$1" --peer host_b host_a

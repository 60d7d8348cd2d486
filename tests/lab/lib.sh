# Helpers for tests that need an RDMA device. A test defines what each host does, then runs it:
#
#	source "$(dirname "$0")/lib.sh"
#	server() { preloaded iperf3 -s; }
#	client() {
#		lab_await_port "$LAB_B" 5201
#		check_rdma "iperf3 uses the device" 1000 preloaded iperf3 -c "$LAB_B" -n 10M
#	}
#	lab_run --fabric rxe --peer server client
#
# The hosts get the script's functions and variables, and these:
#	LAB_FABRIC, LAB_DEVICE, LAB_NETDEV	rxe or siw; this host's RDMA device; its interface
#	LAB_A, LAB_B, LAB_A6, LAB_B6		the hosts' addresses
#	LAB_OUT					a directory that both share
#
# They are scripts/rdma-lab's guests, unless RDMA_TEST_DEVICE names a real device. Then this
# machine is host A, with the address RDMA_TEST_ADDR (and RDMA_TEST_ADDR6). Host B is reached with
# the command in RDMA_TEST_PEER, such as "ssh b", has RDMA_TEST_PEER_ADDR (and _ADDR6, _DEVICE),
# and must see the source and build directories at the same paths.
# shellcheck shell=bash disable=SC2034

set -uo pipefail
lab_inherited=$(compgen -v)

source_dir=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
build_dir=$(realpath -m "${BUILD_DIR:-$source_dir/build}")
library=$build_dir/preload/librspreload.so
debian_library=/usr/lib/$(uname -m)-linux-gnu/rsocket/librspreload.so

# preloaded [VARIABLE=VALUE...] COMMAND...
preloaded() { env LD_PRELOAD="$library" "$@"; }

# skip REASON: ends the test. CI may skip nothing.
skip() {
	if [[ ${CI:-} == true ]]; then
		echo "FAIL cannot be skipped in CI: $*"
		exit 1
	fi
	echo "SKIP $*"
	exit 77
}

# need PROGRAM...
need() {
	local program
	for program; do
		PATH=$PATH:/usr/sbin command -v "$program" >/dev/null || skip "$program is not installed"
	done
}

# For tests that break the network or the device.
need_guests() {
	[[ -z ${RDMA_TEST_DEVICE:-} ]] || skip "it would disturb the real device $RDMA_TEST_DEVICE"
}

ok() {
	echo "ok   $*"
	echo "$*" >>"$LAB_OUT/passed-$LAB_HOST"
}

# Fails the test, from either host and from any subshell, and carries on.
fail() {
	echo "FAIL $*"
	echo "$*" >>"$LAB_OUT/failed-$LAB_HOST"
	return 1
}

# check NAME COMMAND...: COMMAND must succeed. Its output is shown only if it does not.
check() {
	local name=$1 log status=0
	shift
	log=$(mktemp)
	"$@" >"$log" 2>&1 || status=$?
	if ((status == 0)); then
		ok "$name"
	else
		fail "$name (status $status)" || tail -n 40 "$log" | sed 's/^/     /'
	fi
	rm -f "$log"
	return "$status"
}

# check_equal NAME EXPECTED ACTUAL
check_equal() {
	if [[ $2 == "$3" ]]; then ok "$1"; else fail "$1: expected '$2', got '$3'"; fi
}

# check_at_least NAME MINIMUM ACTUAL
check_at_least() {
	if (($3 >= $2)); then ok "$1 ($3)"; else fail "$1: expected at least $2, got $3"; fi
}

# check_rdma NAME PACKETS COMMAND...: COMMAND must succeed, and the device must move that many.
check_rdma() {
	local name=$1 packets=$2 before
	shift 2
	before=$(rdma_packets)
	check "$name" "$@" && check_at_least "$name: device packets" "$packets" $(($(rdma_packets) - before))
}

# device_counter NAME: for example sent_pkts or rcvd_pkts on Soft-RoCE. Soft-iWARP has none.
device_counter() {
	local port=/sys/class/infiniband/$LAB_DEVICE/ports/1
	# The kernel otherwise serves a value that may be 10 ms old.
	sleep 0.02
	cat "$port/hw_counters/$1" 2>/dev/null || cat "$port/counters/$1"
}

# Packets that the device has sent and received.
rdma_packets() {
	local sent=port_xmit_packets received=port_rcv_packets
	[[ $LAB_DEVICE != rxe* ]] || sent=sent_pkts received=rcvd_pkts
	echo $(($(device_counter $sent) + $(device_counter $received)))
}

# kernel_counter GROUP NAME: for example Tcp OutSegs, Udp OutDatagrams or IpExt OutOctets.
kernel_counter() {
	awk -v group="$1:" -v name="$2" '$1 == group {
		if (column) { print $column; exit }
		for (i = 2; i <= NF; i++) if ($i == name) column = i
	}' /proc/net/snmp /proc/net/netstat
}

# drop_roce [NFT_MATCH...]
# Drops the RoCE packets that reach this host. Dropping those that leave would give Soft-RoCE a send
# error, which no lost cable does, and which kills the CM's own queue pair.
drop_roce() {
	nft 'add table inet lab; add chain inet lab in { type filter hook input priority 0; }
		add rule inet lab in udp dport 4791' "$@" drop
}
pass_roce() { nft delete table inet lab; }

# await COMMAND...: repeats it until it succeeds, for up to LAB_PATIENCE seconds (120).
await() {
	local deadline=$((SECONDS + ${LAB_PATIENCE:-120}))
	until "$@"; do
		((SECONDS < deadline)) || fail "timed out waiting for: $*" || return
		sleep 0.1
	done
}

# listening tcp|udp|rdma PORT: on this host. It makes no connection.
listening() {
	case $1 in
	tcp) grep -qsE "$(printf ':%04X' "$2") 0+:0000 0A " /proc/net/tcp /proc/net/tcp6 ;;
	udp) grep -qsE "^ *[0-9]+: [0-9A-F]+$(printf ':%04X' "$2") " /proc/net/udp /proc/net/udp6 ;;
	rdma) [[ $(rdma resource show cm_id | grep 'state LISTEN') == *":$2 "* ]] ;;
	esac
}

# await_port [tcp|udp|rdma] PORT: until this host listens there.
await_port() {
	(($# == 2)) || set -- tcp "$1"
	await listening "$@"
}

# lab_await_port ADDRESS PORT: until a TCP connection succeeds. The server sees that connection;
# if it must not, use await_port and lab_signal on its host.
lab_await_port() { await bash -c ": </dev/tcp/$1/$2" 2>/dev/null; }

# One host calls lab_signal NAME, and the other's lab_await NAME returns. Host B is switched off
# when host A's function returns, so A must wait for B's last check.
lab_signal() { : >"$LAB_OUT/signal-$1"; }
lab_await() { await test -e "$LAB_OUT/signal-$1"; }

# Prints a script that recreates the test's functions and variables.
lab_export() {
	local name
	echo "set -uo pipefail"
	for name in $(comm -13 <(sort <<<"$lab_inherited") <(compgen -v | sort)) "${!RS_@}" CI source_dir; do
		[[ $name =~ ^(lab_inherited|BASH.*|FUNCNAME|PIPESTATUS|OLDPWD|name)$ ]] ||
			declare -p "$name" 2>/dev/null || true # it may be unset
	done
	declare -f
}

# lab_enter a|b COMMAND...: the first thing that a host runs.
lab_enter() {
	export LAB_HOST=$1 PATH=$PATH:/usr/sbin
	shift
	if [[ -z ${LAB_DEVICE:-} ]]; then
		LAB_DEVICE=${LAB_FABRIC}0 LAB_NETDEV=eth0
		LAB_A=10.77.0.1 LAB_B=10.77.0.2 LAB_A6=fd77::1 LAB_B6=fd77::2
	else
		[[ $LAB_HOST == a ]] || LAB_DEVICE=$LAB_PEER_DEVICE
		LAB_NETDEV=$(cat "/sys/class/infiniband/$LAB_DEVICE/ports/1/gid_attrs/ndevs/0" 2>/dev/null)
	fi
	export LAB_OUT LAB_FABRIC LAB_DEVICE LAB_NETDEV LAB_A LAB_B LAB_A6 LAB_B6
	"$@"
}

# lab_run_on_device DIRECTORY PEER COMMAND
lab_run_on_device() {
	local out=$1 device=/sys/class/infiniband/$RDMA_TEST_DEVICE kind=rxe peer_shell status=0
	[[ -d $device ]] || skip "there is no RDMA device named $RDMA_TEST_DEVICE"
	[[ -n ${RDMA_TEST_ADDR:-} ]] || skip "RDMA_TEST_ADDR does not give the device's address"
	[[ -z $2 || -n ${RDMA_TEST_PEER:-} ]] || skip "it needs a second host: set RDMA_TEST_PEER"
	[[ $(<"$device/node_type") != *RNIC ]] || kind=siw
	[[ $kind == "$LAB_FABRIC" ]] || skip "$RDMA_TEST_DEVICE is not the same kind as $LAB_FABRIC"
	printf '%s=%q\n' LAB_OUT "$out" LAB_DEVICE "$RDMA_TEST_DEVICE" \
		LAB_PEER_DEVICE "${RDMA_TEST_PEER_DEVICE:-$RDMA_TEST_DEVICE}" \
		LAB_A "$RDMA_TEST_ADDR" LAB_A6 "${RDMA_TEST_ADDR6:-}" \
		LAB_B "${RDMA_TEST_PEER_ADDR:-}" LAB_B6 "${RDMA_TEST_PEER_ADDR6:-}" >>"$out/context"
	# Each host is a process group, which ends when the file "over" appears.
	local start="cd ${PWD@Q}; source ${out@Q}/context; set -m" end="kill -- -\$! 2>/dev/null"
	if [[ -n $2 ]]; then
		read -ra peer_shell <<<"$RDMA_TEST_PEER"
		"${peer_shell[@]}" bash <<<"$start; lab_enter b $2 </dev/null &
			until [[ -e ${out@Q}/over ]]; do sleep 0.2; done; $end" 2>&1 | sed -u 's/^/[B] /' &
	fi
	bash -c "$start; lab_enter a $3 </dev/null & wait \$!; status=\$?; $end; exit \$status" || status=$?
	: >"$out/over"
	[[ -z $2 ]] || wait $!
	return "$status"
}

# lab_run [--fabric rxe|siw] [--cpus N] [--timeout SECONDS] [--peer 'COMMAND'] COMMAND...
# Succeeds if host A's COMMAND does, and no check has failed on either host.
lab_run() {
	local LAB_FABRIC=rxe lab_options=(--cpus 1 --timeout 1200) lab_peer='' lab_out lab_status=0 lab_why
	while [[ $1 == --* ]]; do
		case $1 in
		--fabric) LAB_FABRIC=$2 ;;
		--peer) lab_peer=$2 ;;
		*) lab_options+=("$1" "$2") ;;
		esac
		shift 2
	done
	if [[ -z ${RDMA_TEST_DEVICE:-} ]]; then
		lab_why=$("$source_dir/scripts/rdma-lab" --probe 2>&1) || skip "$lab_why"
	fi
	mkdir -p "$build_dir"
	lab_out=$(mktemp -d -p "$build_dir" lab-XXXXXX)
	chmod 755 "$lab_out"
	lab_export >"$lab_out/context"
	if [[ -n ${RDMA_TEST_DEVICE:-} ]]; then
		lab_run_on_device "$lab_out" "$lab_peer" "${*@Q}" || lab_status=$?
	else
		local start="source ${lab_out@Q}/context; lab_enter"
		[[ -z $lab_peer ]] || lab_options+=(--peer "$start b $lab_peer")
		RDMA_LAB_OUT=$lab_out "$source_dir/scripts/rdma-lab" --fabric "$LAB_FABRIC" \
			"${lab_options[@]}" "$start a ${*@Q}" || lab_status=$?
	fi
	if compgen -G "$lab_out/failed-*" >/dev/null; then
		sed 's/^/failed: /' "$lab_out"/failed-*
		lab_status=1
	fi
	[[ -z ${RDMA_LAB_OUT:-} ]] || { mkdir -p "$RDMA_LAB_OUT" && cp -r "$lab_out/." "$RDMA_LAB_OUT"; }
	rm -rf "$lab_out"
	return "$lab_status"
}

#!/usr/bin/env bash
# conformance.sh [--fabric rxe|siw] [--full] [SUITE [CASES]]: the black-box suites, on an RC lane
# within one host.
# Without --full, the long suites are cut short, and iWARP gets only a sample.
# shellcheck source=tests/lab/lib.sh
source "$(dirname "$0")/lib.sh"

fabric=rxe full=false real_device=${RDMA_TEST_DEVICE:-}
[[ ${1:-} != --fabric ]] || { fabric=$2 && shift 2; }
[[ ${1:-} != --full ]] || { full=true && shift; }

# suite NAME CASES [VARIABLE=VALUE...]
suite() {
	local path=rc output
	[[ $LAB_FABRIC == rxe ]] || path=iwarp
	output=$(mktemp)
	preloaded RS_VIA=rdma RS_PROMOTE_AFTER=0 RSTEST_PATH=$path RSTEST_ADDRESS="$LAB_A" \
		RSTEST_ADDRESS6="$LAB_A6" RSTEST_CONNECTIONS=50 RSTEST_MIB=40 RSTEST_WINDOW_US=100000 \
		RSTEST_SEARCH_MS=5000 "${@:3}" "$build_dir/tests/$1/$1" "$2" | tee "$output" ||
		fail "$1 on $path"
	if grep -q '^skip ' "$output"; then fail "$1 on $path skipped a case"; fi
}

everything='~[udp]~[one-host]'

on_rxe() {
	local scale=1 stride=23
	if $full; then scale=20 stride=1; fi
	suite conformance "$everything"
	suite differential '*' RSTEST_ROUNDS=$((20 * scale))
	suite stress '*' RSTEST_ROUNDS=$scale RSTEST_TIMEOUT=$((400 * scale))
	suite faults '[dying],[shortage]' RSTEST_ROUNDS=$((5 * scale)) RSTEST_STRIDE=$stride \
		RSTEST_TIMEOUT=$((400 * scale))
	suite handover '*' RSTEST_SAMPLE=$((3 * scale)) RSTEST_ROUNDS=$((8 * scale)) RSTEST_JOBS=2 \
		RSTEST_TIMEOUT=$((400 * scale))
	with_few_ports
}

# 50 clients among 64 ports: a dial that took one of them would keep a later client on TCP.
with_few_ports() {
	[[ -z $real_device ]] || { echo "SKIP few ports: it would change a real host's range" && return; }
	echo 20000 20063 >/proc/sys/net/ipv4/ip_local_port_range || fail "narrowing the port range"
	suite conformance 'thousands of promoted connections*'
}

# Not of RDMA, but it needs a machine whose commit limit and cgroups it may change.
with_own_machine() {
	[[ -z $real_device ]] || { echo "SKIP limits: they would starve a real host" && return; }
	sysctl -q vm.overcommit_kbytes=1000000000 vm.overcommit_memory=2 || fail "strict overcommit"
	mount -t cgroup2 none /sys/fs/cgroup || fail "mounting cgroups"
	echo +memory +pids >/sys/fs/cgroup/cgroup.subtree_control || fail "their controllers"
	local -x RSTEST_JOBS=1 # at the commit limit, no other case could fork
	suite faults '[own-machine]' LD_PRELOAD= RSTEST_PATH=kernel
	suite faults '[own-machine]' RS_VIA=shm RSTEST_PATH=shm RSTEST_SEARCH_MS=300 RSTEST_TIMEOUT=400
}

on_siw() {
	if $full; then suite conformance "$everything"; else suite conformance '[ending][field]'; fi
	suite stress '*epoll' RSTEST_ROUNDS=1
	with_own_machine
}

if (($#)); then
	mapfile -t variables < <(env | grep '^RSTEST_')
	lab_run --fabric "$fabric" --timeout "${LAB_TIMEOUT:-3000}" \
		suite "$1" "${2:-$everything}" "${variables[@]}"
else
	limit=1200
	if $full; then limit=7200; fi
	lab_run --fabric "$fabric" --timeout $limit "on_$fabric"
fi

#!/usr/bin/env bash
# programs.sh [--full | SCENARIO...]: real programs between two hosts on RoCE, default settings.
# shellcheck source=tests/lab/lib.sh
source "$(dirname "$0")/lib.sh"
need_guests
need nft ibv_devices rping

scenarios=("$@")
(($#)) || scenarios=(nc nginx-tls)
[[ ${1:-} != --full ]] || scenarios=()

prepared=$(mktemp -d)
trap 'rm -rf "$prepared"' EXIT
programs() { /usr/bin/python3 -B "$source_dir/tests/programs/run.py" --prepared "$prepared" "$@"; }
programs --role prepare || exit

# A guest takes seconds to read rdma-core for the first time, and TCP is its faster path meanwhile.
play() {
	{ ibv_devices && rping -h; } &>/dev/null
	programs --role "$1" --library "$library" --address "$LAB_B" --meeting "$LAB_OUT" \
		--mib 192 --seconds 40 --requests 4096 "${scenarios[@]}" || fail "the programs' $1"
}

server() {
	play server
	lab_signal served
}

client() {
	local before
	before=$(rdma_packets)
	play client
	check_at_least "device packets" 10000 $(($(rdma_packets) - before))
	lab_await served
}

lab_run --timeout "${LAB_TIMEOUT:-3000}" --peer server client

#!/usr/bin/env bash
# conformance.sh [--full] [SUITE [CASES]]: the black-box suites, on an RC lane within one host.
# Without --full, the long suites are cut short, and iWARP gets only a sample.
# shellcheck source=tests/lab/lib.sh
source "$(dirname "$0")/lib.sh"

full=false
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

roce() {
	local scale=1 stride=16
	if $full; then scale=20 stride=1; fi
	suite conformance "$everything"
	suite differential '*' RSTEST_ROUNDS=$((20 * scale))
	suite stress '*' RSTEST_ROUNDS=$scale RSTEST_TIMEOUT=$((120 * scale))
	suite faults '[dying],[shortage]' RSTEST_ROUNDS=$((5 * scale)) RSTEST_STRIDE=$stride \
		RSTEST_TIMEOUT=$((120 * scale))
}

iwarp() {
	if $full; then suite conformance "$everything"; else suite conformance '[ending][field]'; fi
	suite stress '*epoll' RSTEST_ROUNDS=1
}

if (($#)); then
	mapfile -t variables < <(env | grep '^RSTEST_')
	lab_run --fabric "${FABRIC:-rxe}" --timeout "${LAB_TIMEOUT:-3000}" \
		suite "$1" "${2:-$everything}" "${variables[@]}"
else
	limit=800
	if $full; then limit=7200; fi
	status=0
	lab_run --fabric rxe --timeout $limit roce || status=1
	lab_run --fabric siw --timeout $limit iwarp || status=1
	exit $status
fi

#!/usr/bin/env bash
# Model-checks the hand-over and waking, and that each model fails when a rule is taken out.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
command -v spin >/dev/null || {
	echo "skipped: spin is not installed"
	[[ ${CI:-} == true ]] && exit 1
	exit 77
}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# expect ERRORS MODEL [-DMACRO...]
expect() {
	local errors=$1 model=$2
	shift 2
	cp "$here/$model" .
	spin "$@" -a "$model" >/dev/null
	cc -O1 -w -DSAFETY -o pan pan.c
	./pan -w24 -m100000 >result
	if grep -q "errors: $errors\$" result && ! grep -q 'too small' result; then
		echo "ok: $model $* ($(awk '/states, stored/ {print $1}' result) states, $errors errors)"
	else
		echo "FAIL: $model $*"
		sed '/^unreached/,$d' result
		exit 1
	fi
}

expect 0 exact.pml -DCHILD=0
expect 0 exact.pml -DCHILD=1
expect 0 record.pml
expect 0 wake.pml
expect 0 wake.pml -DFUTEX
for fault in CAP ABANDON GUARD IGNORED_SWAP RECOVER; do
	expect 1 exact.pml -DCHILD=0 -DBREAK_$fault
done
for fault in PLAIN_STORE WAIT_FOR_OWNER LOCK TICKET SECOND_LOOK OLD_VALUES NAMELESS_CLAIM; do
	expect 1 exact.pml -DCHILD=1 -DBREAK_$fault
done
for fault in CAP GUARD RECORD ANNOUNCE STOP WARNING; do expect 1 record.pml -DBREAK_$fault; done
expect 1 wake.pml -DBREAK_ORDER
expect 1 wake.pml -DBREAK_RECHECK
expect 1 wake.pml -DFUTEX -DBREAK_SEEN

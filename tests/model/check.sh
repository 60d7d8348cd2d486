#!/usr/bin/env bash
# Model-checks promotion, return and waking, and that each model fails when a rule is taken out.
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
	cc -w -DSAFETY -o pan pan.c
	./pan -w20 >result
	if grep -q "errors: $errors\$" result && ! grep -q 'too small' result; then
		echo "ok: $model $* ($(awk '/states, stored/ {print $1}' result) states, $errors errors)"
	else
		echo "FAIL: $model $*"
		cat result
		exit 1
	fi
}

expect 0 return.pml -DEXACT=1
expect 0 return.pml -DEXACT=0
expect 0 wake.pml
expect 1 return.pml -DEXACT=1 -DBREAK_GUARD
expect 1 return.pml -DEXACT=1 -DBREAK_RECHECK
expect 1 return.pml -DEXACT=1 -DBREAK_DUPLICATES
expect 1 return.pml -DEXACT=0 -DBREAK_RECORD
expect 1 wake.pml -DBREAK_ORDER
expect 1 wake.pml -DBREAK_RECHECK

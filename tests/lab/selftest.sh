#!/usr/bin/env bash
# The lab and its helpers: two hosts talk over RoCE, packets can be dropped, failures count, a guest
# that dies while it boots is booted again, and one that dies later is reported.
# shellcheck source=tests/lab/lib.sh
source "$(dirname "$0")/lib.sh"
need_guests
need rping nft

port=7174

server() {
	rping -s -P -a "$LAB_B" -p "$port" >/dev/null 2>&1 &
	await_port rdma "$port"
	check "a deliberate failure on host B" false
	lab_signal ready
	lab_await checked
	echo c >/proc/sysrq-trigger
}

is_gone() { [[ $(<"$LAB_OUT/../console-2") == *"Kernel Offset"* ]]; }
rping_fails() { ! timeout 2 rping -c -C 1 -a "$LAB_B" -p "$port"; }

client() {
	lab_await ready
	check_rdma "rping" 10 rping -c -C 10 -a "$LAB_B" -p "$port"
	check "nftables loads" drop_roce
	check "dropped RoCE packets stop rping" rping_fails
	lab_signal checked
	await is_gone
}

# scripts/demo uses the helpers under "set -e", and outside CI.
(set -e; unset CI; lab_export >/dev/null)
exported=$?
((exported == 0)) || { echo "FAIL lab_export fails on an unset variable" && exit 1; }

need qemu-system-x86_64
flaky=$(mktemp -d)
trap 'rm -rf "$flaky"' EXIT
cat >"$flaky/qemu-system-x86_64" <<-QEMU
	#!/bin/sh
	case "\$*" in *lab_host=2*) mkdir "$flaky/died" 2>/dev/null && exit 1 ;; esac
	exec "$(command -v qemu-system-x86_64)" "\$@"
QEMU
chmod +x "$flaky/qemu-system-x86_64"

output=$(PATH=$flaky:$PATH lab_run --timeout 200 --peer server client 2>&1)
status=$?
echo "${output//FAIL a deliberate/expected: a deliberate}" | grep -v '^failed: a deliberate'
[[ -d $flaky/died && $status == 1 && $(grep -c '^ok ' <<<"$output") == 4 &&
	$output == *"host B died"*"Kernel panic"* &&
	$(grep '^failed: ' <<<"$output") == "failed: a deliberate failure on host B (status 1)" ]]

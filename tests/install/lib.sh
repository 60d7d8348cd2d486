# What the install tests share. They work on a clone of HEAD, outside the checkout.
# shellcheck shell=bash

set -euo pipefail
source_dir=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
PATH=$PATH:/usr/sbin:/sbin

skip() {
	echo "SKIP $*"
	[[ ${CI:-} != true ]] || exit 1
	exit 77
}

die() {
	echo "FAIL $*" >&2
	exit 1
}

# clone_with PROGRAM...: enters the clone, in a new directory $work, if the programs are installed.
clone_with() {
	local program
	for program in git "$@"; do
		command -v "$program" >/dev/null || skip "$program is not installed"
	done
	[[ -e $source_dir/.git ]] || skip "the source is not a git checkout"
	work=$(mktemp -d)
	trap 'rm -rf "$work"' EXIT
	chmod 755 "$work"
	git clone -q "file://$source_dir" "$work/clone"
	cd "$work/clone"
}

as_ordinary_user() {
	if ((EUID == 0)); then setpriv --reuid=65534 --regid=65534 --clear-groups "$@"; else "$@"; fi
}

# What a user does first, with only the installed files: iperf3 under a bare LD_PRELOAD. The
# kernel's own count, which rsocket-stat passes on, must stop while the lane's grows.
main_job() {
	rsocket-run --check iperf3
	rsocket-run true
	local port=$((20000 + RANDOM % 10000)) tries shown=false
	LD_PRELOAD=librspreload.so timeout 100 iperf3 -s -1 -B 127.0.0.1 -p "$port" &
	until [[ $(ss -Hltn "sport = :$port") ]]; do kill -0 $! && sleep 0.1 || return; done
	LD_PRELOAD=librspreload.so iperf3 -c 127.0.0.1 -p "$port" -t 3 -b 400M &
	for ((tries = 0; tries < 20; tries++)); do
		rsocket-stat --watch 0.2 --count 1 --pid $! | grep -E " shm(/kernel)? .* MiB +0 B" && shown=true && break
	done
	wait $! && wait && $shown
}

# It fails unless a lane carries the bytes, and they are right.
check_shared_memory() {
	local port=$((20000 + RANDOM % 10000))
	timeout 100 rsocket-fabric --bind 127.0.0.1 --port "$port" >/dev/null &
	until [[ $(ss -Hltn "sport = :$port") ]]; do kill -0 $! && sleep 0.1 || return; done
	rsocket-fabric --port "$port" --time 0.05 127.0.0.1 && wait $!
}

run_main_job() {
	local job
	for job in main_job check_shared_memory; do
		(cd / && as_ordinary_user bash -ec "$(declare -f $job); $job") || die "$job"
	done
}

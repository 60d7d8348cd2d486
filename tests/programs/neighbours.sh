#!/usr/bin/env bash
# neighbours.sh LIBRARY CONFORMANCE NEIGHBOUR: conformance cases beside other preloaded libraries.
set -uo pipefail
library=$(realpath "$1") conformance=$2 neighbour=$(realpath "$3")
status=0

# beside PRELOADS [PATH]
beside() {
	echo "LD_PRELOAD=$1"
	ASAN_OPTIONS=detect_leaks=0 RSTEST_PATH=${2:-shm} RS_PROMOTE_AFTER=0 LD_PRELOAD=$1 "$conformance" \
		'[field]~[promotion]~[udp]~[confined]~threads*,~[udp]every*,a child*' | grep -v '^ok ' || status=1
}

for name in libjemalloc.so.2 libasan.so; do
	if [[ $(g++ -print-file-name=$name) != /* ]]; then
		echo "skip: $name is not installed"
		exit 77
	fi
done
beside "libjemalloc.so.2 $library"
beside "$library libjemalloc.so.2"
beside "$(g++ -print-file-name=libasan.so) $library"
beside "$neighbour $library"
# Behind us, these two would miss the calls that a lane answers.
beside "$library $neighbour" kernel
beside "$library $(g++ -print-file-name=libasan.so)" kernel

# A name that we export could take the place of one of the program's own. The exceptions are from
# newer releases of these libraries, and AddressSanitizer's.
names() { nm -D --defined-only "$@" | awk '$2 != "A" {sub(/@.*/, "", $3); print $3}' | sort -u; }
if comm -23 <(names "$library") \
	<(names "$(g++ -print-file-name=libc.so.6)" "$(g++ -print-file-name=librdmacm.so)" \
		"$(g++ -print-file-name=liburing.so)") | grep -Ev \
	'^(repoll_|pidfd_spawn|io_uring_(queue_init_mem|submit_and_wait_(min_timeout|reg))$|__asan_default_options$)'; then
	echo "FAIL the library exports those names, which are not the system's"
	status=1
fi
exit "$status"

# What the native handshake's lab tests share.
# shellcheck shell=bash disable=SC2034
# shellcheck source=tests/lab/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

transfer=$build_dir/tests/lab/native-transfer

# Each runs a command on one rsocket core. With `require`, ours cannot pass by falling back.
ours() { timeout 600 env LD_PRELOAD="$library" RS_HANDSHAKE=native RS_REQUIRE=1 "$@"; }
ours_or_tcp() { timeout 600 env LD_PRELOAD="$library" RS_HANDSHAKE=native "$@"; }
debian() { timeout 600 env LD_PRELOAD="$debian_library" "$@"; }
# For programs that call librdmacm's r* functions themselves.
linked() { timeout 600 env "$@"; }

# check_native NAME PACKETS COMMAND...: Soft-iWARP counts no packets.
check_native() {
	if [[ $LAB_FABRIC == rxe ]]; then check_rdma "$@"; else check "$1" "${@:3}"; fi
}

# end_job PID: ends a server that one of the above started in the background.
end_job() {
	local child
	read -r child <"/proc/$1/task/$1/children"
	kill "${child:-$1}"
	wait "$1" 2>/dev/null || true
}

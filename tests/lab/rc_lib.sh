# What rc.sh and failover.sh share: running rc-duplex, and reading its state files.
# shellcheck shell=bash disable=SC2034
# shellcheck source=tests/lab/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

states=/tmp/rc-states-$$
nobody=65534

lane_name() { if [[ $LAB_FABRIC == rxe ]]; then echo rc; else echo iwarp; fi; }

# duplex NAME ROLE ADDRESS PORT [VARIABLE=VALUE...]: starts it in the background, as $!.
duplex() {
	[[ -d $states ]] || mkdir -m 777 "$states"
	env LD_PRELOAD="$library" "${@:5}" "$build_dir/tests/lab/rc-duplex" "$2" "$3" "$4" "$states/$1" &
}

# state NAME: sets sending, receiving, sent, received, by_lane, how and reason.
state() {
	[[ -e $states/$1 ]] && read -r sending receiving sent received by_lane how reason <"$states/$1"
}

is_on() { state "$1" && [[ $sending == "$2" && $receiving == "$2" ]]; }
has_reached() { state "$1" && (($2 >= $3)); }
has_reached_on() { is_on "$1" "$2" && (($3 >= $4)); }
has_ended() { state "$1" && [[ $how != running ]]; }

# flows WHAT NAME PATH: both directions come to PATH, and another MiB arrives by it.
flows() {
	local count=by_lane
	[[ $3 != kernel ]] || count=received
	if await is_on "$2" "$3" && await has_reached_on "$2" "$3" $count $((count + 1048576)); then
		ok "$1"
	else
		fail "$1: $(cat "$states/$2")"
	fi
}

# ends WHAT NAME HOW
ends() {
	await has_ended "$2"
	check_equal "$1" "$3" "${how:-}"
}

# meet NAME: waits until the other host gets here too.
meet() {
	lab_signal "$1-$LAB_HOST"
	lab_await "$1-$(tr ab ba <<<"$LAB_HOST")"
}

# nothing_lost NAME: on both hosts, for a stream that has been told to finish.
nothing_lost() {
	ends "the stream ends cleanly" "$1" finished
	echo "$sent" >"$LAB_OUT/sent-${1%.*}-$LAB_HOST"
	meet "ended-${1%.*}"
	check_equal "every byte arrived" "$(cat "$LAB_OUT/sent-${1%.*}-$(tr ab ba <<<"$LAB_HOST")")" \
		"$received"
}

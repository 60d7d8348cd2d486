#!/usr/bin/env bash
# usage: tests/programs/redis_suite.sh LIBRARY [UNIT...]
#
# Runs Redis's own tests on Debian's redis-server, with every connection promoted at once. A unit,
# such as unit/type/list, that fails is run again on the kernel, and counts only if it passes there.
# The tests come from Debian's source package, and are kept in BUILD_DIR. It needs tcl, and the
# right to make namespaces. All units take about half an hour, so CI does not run this.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../../scripts/common.sh"
[[ -f ${1:-} ]] || help_and_exit 2
home=$BUILD_DIR/redis-suite
mkdir -p "$home"
library=$home/librspreload.so
install "$1" "$library"
shift

fetch() {
	local apt=(apt-get -qq -o "Dir::Etc::SourceList=$home/sources.list" -o Dir::Etc::SourceParts=-
		-o "Dir::State::Lists=$home/lists" -o "Dir::Cache=$home/cache")
	mkdir -p "$home/lists/partial" "$home/cache" "$home/unpacked"
	# shellcheck disable=SC2016 # They are apt's variables.
	apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) main' 'Origin: Debian' |
		sort -u >"$home/sources.list"
	quietly "${apt[@]}" update
	(cd "$home" && quietly "${apt[@]}" source --download-only redis)
	tar -xf "$home"/redis_*.orig.tar.* -C "$home/unpacked" --strip-components 1
	for program in server cli benchmark check-aof check-rdb; do
		ln -sf "$(command -v "redis-$program")" "$home/unpacked/src/"
	done
	mv "$home/unpacked" "$home/source"
}

# passes UNIT LOG [VARIABLE=VALUE...]
passes() {
	timeout 900 unshare --net --pid --kill-child --mount-proc \
		sh -c 'ip link set lo up && "$@"' - env "${@:3}" \
		tclsh tests/test_helper.tcl --clients 1 --durable --single "$1" >"$2" 2>&1 </dev/null
}

[[ -d $home/source ]] || fetch
cd "$home/source"
units=("$@")
(($#)) || mapfile -t units < <(tclsh tests/test_helper.tcl --list-tests)
for unit in "${units[@]}"; do
	log=$home/${unit//\//-}
	: >"$log.lanes"
	if passes "$unit" "$log.log" LD_PRELOAD="$library" RS_PROMOTE_AFTER=0 RS_LOG=info \
		RS_LOG_FILE="$log.lanes"; then
		echo "passed $unit: $(grep -c 'sends by shm' "$log.lanes") promotions"
	elif passes "$unit" "$log.kernel.log"; then
		echo "failed $unit: see $log.log"
	else
		echo "skipped $unit: it fails on the kernel too; compare $log.log and $log.kernel.log"
	fi
done | tee "$home/results" | summarise
! grep -q '^failed' "$home/results"

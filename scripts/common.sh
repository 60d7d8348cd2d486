# Shared by the scripts that build the project.
# shellcheck shell=bash

set -euo pipefail
source_dir=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
BUILD_DIR=$(realpath -m "${BUILD_DIR:-$source_dir/build}")
export BUILD_DIR PATH=$PATH:/usr/sbin:/sbin

# Debian's, which has the modules that the packages bring, rather than one earlier in PATH.
python=/usr/bin/python3
[[ -x $python ]] || python=python3

# help_and_exit STATUS: prints the comment at the top of the calling script.
help_and_exit() {
	sed -n '2,/^[^#]/s/^# \?//p' "$0" | grep -v '^shellcheck' >&"$(($1 ? 2 : 1))"
	exit "$1"
}

# quietly COMMAND...: shows its output only if it fails.
quietly() {
	local output
	output=$("$@" 2>&1) || {
		echo "$output" >&2
		return 1
	}
}

# For scripts that need no test: a new build directory leaves them out, with their packages.
configure_lean() {
	[[ -f $BUILD_DIR/build.ninja ]] ||
		quietly meson setup "$BUILD_DIR" "$source_dir" -Dtests=false
}

# configure_full [MESON_OPTION...]
configure_full() {
	local again=()
	[[ ! -f $BUILD_DIR/build.ninja ]] || again=(--reconfigure)
	quietly meson setup "${again[@]}" "$BUILD_DIR" "$source_dir" -Dtests=true -Dtools=true "$@"
}

# results_of BUILD_DIRECTORY: "passed", "failed" or "skipped", and the name, for each test that ran.
results_of() {
	"$python" - "$1/meson-logs/testlog.json" <<-'PYTHON'
		import json, sys
		words = {"OK": "passed", "EXPECTEDFAIL": "passed", "SKIP": "skipped"}
		for test in map(json.loads, open(sys.argv[1])): print(words.get(test["result"], "failed"), test["name"])
	PYTHON
}

# Reads such lines, and prints the totals.
summarise() {
	awk '$1 != "passed" { print } { n[$1]++ }
		END { printf "%d passed, %d failed, %d skipped\n", n["passed"], n["failed"], n["skipped"] }'
}

# build [TARGET...]
build() {
	echo "Building in $BUILD_DIR" >&2
	if [[ -t 2 ]]; then ninja -C "$BUILD_DIR" "$@" >&2; else quietly ninja -C "$BUILD_DIR" "$@"; fi
}

# run_suite ARGUMENT...: the benchmarks in bench/suite.
run_suite() { PYTHONPATH=$source_dir/bench "$python" -B -m suite "$@"; }

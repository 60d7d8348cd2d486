#!/usr/bin/env bash
# Everything that is installed builds for aarch64, without a warning, and each source file by itself.
# shellcheck source=tests/install/lib.sh
source "$(dirname "$0")/lib.sh"
clone_with aarch64-linux-gnu-g++

meson setup build --cross-file scripts/aarch64.ini -Dtests=false -Dwerror=true -Dunity=off \
	-Doptimization=0 -Ddebug=false
ninja -C build -j "$(nproc)"
for file in preload/librspreload.so tools/rsocket-{stat,check,fabric}; do
	[[ $(readelf -h "build/$file") == *AArch64* ]] || die "$file is not built for aarch64"
done

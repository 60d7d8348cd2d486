#!/usr/bin/env bash
# meson install from a clone, built with Clang, under a prefix with a space in it.
# shellcheck source=tests/install/lib.sh
source "$(dirname "$0")/lib.sh"
clone_with clang++ iperf3 ss

prefix="$work/my prefix"
mkdir "$work/config"
echo "iperf3 * * *" | tee "$work/config/preload_config" >"$work/rules"
CXX=clang++ meson setup build --prefix "$prefix" --libdir lib -Dconfig_dir="$work/config" \
	-Dtests=false -Dwerror=true -Doptimization=0 -Ddebug=false
ninja -C build -j "$(nproc)" install
cd /
rm -rf "$work/clone"

cmp "$work/rules" "$work/config/preload_config" || die "the install changed preload_config"
for file in include/rspreload.h share/man/man1/rsocket-{fabric,run,stat}.1 share/man/man5/preload_config.5 \
	share/man/man7/librspreload.7 share/bash-completion/completions/rsocket-{fabric,run,stat} \
	share/doc/rspreload/{troubleshooting.md,examples/preload_config}; do
	[[ -f $prefix/$file ]] || die "$file is not installed"
done
PATH=$prefix/bin:$PATH
rsocket-run grep -q "$prefix/lib/librspreload.so" /proc/self/maps || die "rsocket-run misses the library"
[[ $(rsocket-run --check iperf3) == *"$work/config/preload_config:1"* ]] || die "config_dir is not used"
LD_LIBRARY_PATH=$prefix/lib run_main_job

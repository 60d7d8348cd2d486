#!/usr/bin/env bash
# usage: old_glibc.sh [GLIBC_VERSION]
#
# Builds with GCC 11 against RHEL 8's glibc and kernel headers, and moves a stream onto shared
# memory under that glibc. conda-forge also has 2.34 (RHEL 9) and 2.39.
# shellcheck source=tests/install/lib.sh
source "$(dirname "$0")/lib.sh"
version=${1:-2.28}
[[ $(uname -m) == x86_64 ]] || skip "the old toolchain is for x86-64"
command -v micromamba >/dev/null ||
	skip "micromamba, which fetches the old toolchain, is not installed:" \
		"see https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
clone_with ss

toolchain=${XDG_CACHE_HOME:-$HOME/.cache}/rspreload/glibc-$version
if [[ ! -f $toolchain/complete ]]; then
	rm -rf "$toolchain"
	micromamba create --quiet --yes --prefix "$toolchain" --override-channels --channel conda-forge \
		gxx_impl_linux-64=11 "sysroot_linux-64=$version"
	touch "$toolchain/complete"
fi
libraries=$toolchain/x86_64-conda-linux-gnu/sysroot/lib64

# This machine's headers of the other dependencies, without its libc's and kernel's.
headers=$work/include
mkdir -p "$headers/rdma"
ln -s /usr/include/{boost,CLI,nlohmann,infiniband} "$headers"
ln -s /usr/include/rdma/{rdma_cma,rdma_verbs,rsocket}.h "$headers/rdma"

# Meson warns of any feature that is newer than the version which meson.build asks for.
BOOST_INCLUDEDIR=$headers BOOST_LIBRARYDIR=$headers CXXFLAGS="-isystem $headers" \
	CXX=$toolchain/bin/x86_64-conda-linux-gnu-g++ \
	LDFLAGS="-static-libstdc++ -Wl,--dynamic-linker=$libraries/ld-linux-x86-64.so.2,-rpath=$libraries" \
	meson setup build --fatal-meson-warnings -Dtests=false -Dwerror=true -Doptimization=0 -Ddebug=false
ninja -C build -j "$(nproc)"

PATH=$PWD/build/tools:$PATH
loaded=$(LD_TRACE_LOADED_OBJECTS=1 LD_PRELOAD=$PWD/build/preload/librspreload.so rsocket-fabric)
for library in lib{c.so.6,pthread.so.0,dl.so.2,m.so.6}; do
	[[ $loaded != *"$library => "* || $loaded == *"$library => $libraries/"* ]] ||
		die "$library is not glibc $version's: $loaded"
done
check_shared_memory || die "shared memory under glibc $version"

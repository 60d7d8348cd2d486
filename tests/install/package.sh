#!/usr/bin/env bash
# meson dist, the Debian package built from its tarball, lintian, and the package at work.
# shellcheck source=tests/install/lib.sh
source "$(dirname "$0")/lib.sh"

# Runs as root, on a system whose changes are thrown away.
install_and_use() {
	local rules=/etc/rdma/rsocket/preload_config
	dpkg -s librdmacm1 >/dev/null || die "librdmacm1 should be installed beside it"
	mkdir -p "${rules%/*}"
	echo "iperf3 * * *" >"$rules"
	dpkg --no-triggers --install "$1"
	run_main_job
	dpkg --no-triggers --purge rspreload
	[[ $(<"$rules") == "iperf3 * * *" ]] || die "the package changed preload_config"
	[[ $(dpkg --verify librdmacm1) != *.so* ]] || die "the package changed librdmacm1"
	[[ ! -e /usr/bin/rsocket-run ]] || die "the package is not gone"
}

# Runs in a mount namespace of its own.
cover_system() {
	local directory
	mkdir "$1"
	mount -t tmpfs scratch "$1"
	for directory in /usr /etc /var; do
		mkdir -p "$1$directory"/{upper,work}
		mount -t overlay -o "lowerdir=$directory,upperdir=$1$directory/upper,workdir=$1$directory/work" \
			overlay "$directory"
	done
}

if (($#)); then
	[[ $1 == --in-guest ]] || cover_system "${2%/*}/layers"
	install_and_use "$2"
	exit
fi

clone_with dpkg-buildpackage dh lintian iperf3 ss
meson setup build -Dtests=false >/dev/null
meson dist -C build --no-tests
tar -C "$work" -xf build/meson-dist/rspreload-*.tar.xz
cd "$work"/rspreload-*/
# The least optimisation with which _FORTIFY_SOURCE still applies.
DEB_CXXFLAGS_APPEND="-O1 -g0" DEB_BUILD_OPTIONS="noautodbgsym terse" dpkg-buildpackage --no-sign
package=$(echo "$work"/rspreload_*.deb)
lintian --allow-root --fail-on error,warning,info --display-info "$work"/rspreload_*.changes

if ((EUID == 0)); then
	unshare --mount "$source_dir/tests/install/package.sh" --in-namespace "$package"
else
	why=$("$source_dir/scripts/rdma-lab" --probe 2>&1) || skip "installing needs root or the lab: $why"
	"$source_dir/scripts/rdma-lab" "${source_dir@Q}/tests/install/package.sh --in-guest ${package@Q}"
fi

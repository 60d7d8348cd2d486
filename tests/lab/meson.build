# Tests that need an RDMA device; see lib.sh.
lab_test = {
  'suite': 'lab',
  'timeout': 1300,
  'env': {'BUILD_DIR': meson.project_build_root()},
}

test('lab-selftest', find_program('selftest.sh'), kwargs: lab_test, priority: 30)

rc_duplex = executable('rc-duplex', 'rc_duplex.cpp',
  link_with: support_library, dependencies: [threads, dl], include_directories: root_include,
  override_options: test_options)
rc_bad_peer = executable('rc-bad-peer', 'rc_bad_peer.cpp', '../../core/rc/wire.cpp',
  link_with: support_library, include_directories: root_include,
  dependencies: [threads, dl, dependency('librdmacm'), dependency('libibverbs')],
  override_options: test_options)
test('lab-rc', find_program('rc.sh'), kwargs: lab_test, priority: 150,
  depends: [rc_duplex, rc_bad_peer])
test('lab-failover', find_program('failover.sh'), kwargs: lab_test, priority: 100,
  depends: rc_duplex)
outage_peer = executable('outage-peer', 'outage_peer.cpp',
  link_with: support_library, dependencies: [threads, dl], include_directories: root_include,
  override_options: test_options)
test('lab-outage', find_program('outage.sh'), kwargs: lab_test, priority: sleepy,
  depends: [preload_library, outage_peer])
native_transfer = executable('native-transfer', 'native_transfer.cpp')
foreach fabric : ['rxe', 'siw']
  foreach part : ['sockets', 'hosts']
    test('native-@0@-@1@'.format(part, fabric), find_program('native_@0@.sh'.format(part)),
      args: fabric, kwargs: lab_test, priority: 50,
      depends: [preload_library, native_transfer, direct_write])
  endforeach
endforeach
test('lab-tools', find_program('tools.sh'), kwargs: lab_test, priority: 25,
  depends: preload_library)

datagram_peer = executable('datagram-peer', 'datagram_peer.cpp',
  include_directories: root_include, link_with: support_library, dependencies: [threads, dl],
  override_options: test_options)
test('lab-datagram', find_program('datagram.sh'), kwargs: lab_test, priority: 250,
  depends: [datagram_peer, conformance])

foreach fabric, seconds : {'rxe': 300, 'siw': 15}
  test('lab-conformance-' + fabric, find_program('conformance.sh'), args: ['--fabric', fabric],
    kwargs: lab_test, priority: seconds,
    depends: [preload_library, support_helpers, conformance, differential, stress, faults,
              handover, handover_end])
endforeach
test('lab-programs', find_program('programs.sh'), kwargs: lab_test, priority: 80,
  depends: preload_library)

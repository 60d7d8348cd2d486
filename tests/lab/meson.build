# Tests that need an RDMA device; see lib.sh. Meson starts those of highest priority first, so a
# test's priority is roughly its length in seconds.
lab_test = {
  'suite': 'lab',
  'timeout': 900,
  'env': {'BUILD_DIR': meson.project_build_root()},
}

test('lab-selftest', find_program('selftest.sh'), kwargs: lab_test, priority: 30)

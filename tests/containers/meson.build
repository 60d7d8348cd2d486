test('containers', find_program('test_containers.py'),
  env: {'PYTHONDONTWRITEBYTECODE': '1', 'RSTEST_LIBRARY': preload_library.full_path()},
  depends: preload_library, suite: 'host', timeout: 600, priority: sleepy)

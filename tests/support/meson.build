# Black-box suites link none of the library's code: they meet it only through LD_PRELOAD.
support_library = static_library('support',
  'base.cpp', 'lane.cpp', 'net.cpp', 'pattern.cpp', 'process.cpp', 'traffic.cpp',
  cpp_args: '-DRSTEST_HELPERS="@0@"'.format(meson.current_build_dir()),
  include_directories: root_include, override_options: ['optimization=1', 'debug=false'])
runner_library = static_library('runner', 'runner.cpp',
  cpp_args: catch2_args, dependencies: catch2_found, include_directories: root_include,
  override_options: test_options + ['debug=false'])
support = declare_dependency(
  link_whole: runner_library, link_with: support_library, compile_args: catch2_args,
  dependencies: [catch2_found, threads, dl], include_directories: root_include)

support_helpers = [
  executable('busy-program', 'busy_program.cpp', override_options: ['b_sanitize=none']),
  executable('datagram-program', 'datagram_program.cpp', override_options: ['b_sanitize=none']),
  executable('echo-program', 'echo_program.cpp', override_options: ['b_sanitize=none']),
  executable('echo-program-static', 'echo_program.cpp', link_args: '-static',
    override_options: ['b_sanitize=none']),
  executable('locking-program', 'locking_program.cpp', override_options: ['b_sanitize=none']),
  executable('waiting-program', 'waiting_program.cpp', override_options: ['b_sanitize=none']),
]

on_shared_memory = {
  'env': {
    'LD_PRELOAD': preload_library.full_path(),
    'RS_PROMOTE_AFTER': '0',
    'RSTEST_PATH': 'shm',
  },
  'depends': support_helpers + [preload_library],
  'suite': 'host',
  'timeout': 900,
}

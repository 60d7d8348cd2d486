if not get_option('tools')
  subdir_done()
endif

unreachable_programs = [
  executable('static-program', 'unreachable.cpp',
    link_args: '-static', override_options: 'b_sanitize=none'),
  executable('go-program', 'unreachable.cpp', cpp_args: '-DAS_GO'),
]

foreach name : ['control', 'fabric', 'run', 'stat']
  test('rsocket-' + name, find_program('/usr/bin/python3', 'python3'),
    args: ['-B', files('test_@0@.py'.format(name))],
    env: {'BUILD_DIR': meson.project_build_root()},
    depends: [preload_library, unreachable_programs, modules, rsocket_stat, rsocket_check,
              rsocket_fabric],
    suite: 'host',
    timeout: 600,
    priority: name == 'control' ? sleepy : 0,
  )
endforeach

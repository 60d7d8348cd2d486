neighbour = shared_module('neighbour', 'neighbour.cpp',
  dependencies: dl, override_options: ['b_sanitize=none'])

test('programs', find_program('run.py'), args: ['--library', preload_library],
  env: {'PYTHONDONTWRITEBYTECODE': '1'}, suite: 'host', timeout: 900, priority: 40)
test('neighbours', find_program('neighbours.sh'), args: [preload_library, conformance, neighbour],
  depends: support_helpers, suite: 'host', timeout: 600, priority: 15)

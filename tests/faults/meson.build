faults = executable('faults',
  'bad_peers.cpp', 'cgroups.cpp', 'dying.cpp', 'shortage.cpp', 'soak.cpp',
  dependencies: support, override_options: test_options)
test('faults', faults, kwargs: on_shared_memory, priority: sleepy)

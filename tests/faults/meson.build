faults = executable('faults', 'dying.cpp', 'shortage.cpp', 'soak.cpp',
  dependencies: support, override_options: test_options)

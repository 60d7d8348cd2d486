double_tests = executable('double-tests', 'cards.cpp', 'datagrams.cpp', 'memory.cpp',
  'native.cpp', 'order.cpp', 'recalls.cpp', 'rules.cpp', 'stopping.cpp', 'streams.cpp',
  dependencies: [catch2, verbs_double], override_options: test_options)
test('double', double_tests, suite: 'unit', timeout: 300, priority: sleepy)

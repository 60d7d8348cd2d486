differential = executable('differential', 'differential.cpp',
  dependencies: support, override_options: test_options)
test('differential', differential, kwargs: on_shared_memory, priority: 20)

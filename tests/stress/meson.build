stress = executable('stress', 'switching.cpp',
  dependencies: support, override_options: test_options)
test('stress', stress, kwargs: on_shared_memory, priority: 20)

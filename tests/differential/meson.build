differential = executable('differential', 'differential.cpp',
  dependencies: support, override_options: test_options)

stress = executable('stress', 'switching.cpp',
  dependencies: support, override_options: test_options)

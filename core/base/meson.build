core_sources += files(
  'address.cpp',
  'copy.cpp',
  'deep_stack.cpp',
  'sys.cpp',
)

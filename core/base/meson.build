core_sources += files(
  'address.cpp',
  'copy.cpp',
  'sys.cpp',
)

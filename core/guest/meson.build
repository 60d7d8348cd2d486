core_sources += files(
  'fd.cpp',
  'fork.cpp',
  'heap.cpp',
  'loaded_object.cpp',
  'mapping.cpp',
  'mutex.cpp',
  'resident.cpp',
  'settings.cpp',
  'signals.cpp',
  'small_file.cpp',
  'spawn.cpp',
  'thread.cpp',
)

core_sources += files(
  'cm.cpp',
  'completions.cpp',
  'device.cpp',
  'interfaces.cpp',
  'library.cpp',
  'memory.cpp',
  'owner.cpp',
  'pinning.cpp',
  'queue_pair.cpp',
  'removal.cpp',
  'session.cpp',
  'warnings.cpp',
)

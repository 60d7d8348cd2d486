core_sources += files(
  'lane.cpp',
  'link.cpp',
  'links.cpp',
  'mirror.cpp',
  'ring.cpp',
  'ringer.cpp',
  'search.cpp',
  'spares.cpp',
  'wire.cpp',
)

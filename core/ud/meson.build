core_sources += files(
  'headers.cpp',
  'lookup.cpp',
  'queue_pair_data.cpp',
  'queue_pair_setup.cpp',
  'responder.cpp',
)

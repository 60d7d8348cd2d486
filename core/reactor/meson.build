core_sources += files(
  'service_inbox.cpp',
  'service_loop.cpp',
  'sleeper.cpp',
  'spinner.cpp',
)

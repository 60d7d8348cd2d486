core_sources += files(
  'bell_set.cpp',
  'cpu_list.cpp',
  'cpu_quota.cpp',
  'metronome.cpp',
  'parting.cpp',
  'service_inbox.cpp',
  'service_loop.cpp',
  'sleeper.cpp',
  'spinner.cpp',
)

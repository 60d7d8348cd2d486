core_sources += files(
  'board.cpp',
  'log.cpp',
  'log_sink.cpp',
  'off_switch.cpp',
  'sign.cpp',
  'status.cpp',
  'status_summary.cpp',
)

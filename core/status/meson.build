core_sources += files(
  'board.cpp',
  'log.cpp',
  'log_sink.cpp',
  'status.cpp',
  'status_summary.cpp',
)

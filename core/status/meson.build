core_sources += files(
  'board.cpp',
  'log.cpp',
  'status.cpp',
  'status_summary.cpp',
)

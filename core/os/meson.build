core_sources += files()
core_sources += files('board.cpp', 'status.cpp', 'status_summary.cpp')

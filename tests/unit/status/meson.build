unit_sources += files('board_test.cpp')

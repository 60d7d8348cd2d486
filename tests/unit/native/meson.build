unit_sources += files('native_test.cpp')

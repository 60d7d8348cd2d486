unit_sources += files('settings_test.cpp')

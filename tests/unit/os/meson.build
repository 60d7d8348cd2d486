unit_sources += files('os.cpp')

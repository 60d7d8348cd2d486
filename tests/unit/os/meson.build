unit_sources += files('os.cpp', 'yielding.cpp')

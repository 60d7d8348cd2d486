unit_sources += files('copy.cpp', 'os.cpp', 'yielding.cpp')

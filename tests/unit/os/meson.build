unit_sources += files('copy.cpp', 'loaded_object.cpp', 'os.cpp', 'yielding.cpp')

unit_sources += files('copy.cpp', 'loaded_object.cpp', 'os.cpp', 'parting.cpp', 'yielding.cpp')

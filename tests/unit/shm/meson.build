unit_sources += files('ring.cpp')

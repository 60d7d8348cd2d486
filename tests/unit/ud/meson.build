unit_sources += files('datagrams.cpp')

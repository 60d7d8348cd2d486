core_sources += files('create.cpp')

unit_sources += files('handover.cpp')

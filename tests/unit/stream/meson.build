unit_sources += files('handover.cpp', 'precedent.cpp')

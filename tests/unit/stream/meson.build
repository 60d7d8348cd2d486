unit_sources += files('handover.cpp', 'precedent.cpp', 'tick_pace.cpp')

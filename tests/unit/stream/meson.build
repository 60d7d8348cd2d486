unit_sources += files('handover.cpp', 'precedent.cpp', 'sharing.cpp', 'tick_pace.cpp')

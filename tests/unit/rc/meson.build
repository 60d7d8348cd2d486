unit_sources += files('epochs.cpp', 'protocol.cpp', 'schedules.cpp', 'wire.cpp')

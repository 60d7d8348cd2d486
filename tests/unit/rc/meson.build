unit_sources += files('protocol.cpp', 'schedules.cpp', 'wire.cpp')

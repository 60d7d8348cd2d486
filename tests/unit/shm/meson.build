unit_sources += files('ring.cpp', 'store_choice.cpp')

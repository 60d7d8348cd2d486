core_sources += files('lane.cpp', 'link.cpp', 'mirror.cpp', 'ring.cpp', 'search.cpp', 'wire.cpp', )

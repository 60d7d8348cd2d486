unit_sources += files('cgroups.cpp', 'copy.cpp', 'filter_code.cpp', 'loaded_object.cpp', 'os.cpp',
  'parting.cpp', 'yielding.cpp')

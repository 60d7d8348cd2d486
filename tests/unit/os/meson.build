unit_sources += files('copy.cpp', 'filter_code.cpp', 'loaded_object.cpp', 'os.cpp', 'parting.cpp',
  'yielding.cpp')

core_sources += files(
  'blocking.cpp',
  'control.cpp',
  'description.cpp',
  'sharing.cpp',
  'socket.cpp',
)

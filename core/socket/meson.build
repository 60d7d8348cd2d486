core_sources += files(
  'blocking.cpp',
  'closing.cpp',
  'control.cpp',
  'description.cpp',
  'diag.cpp',
  'sharing.cpp',
  'socket.cpp',
)

core_sources += files(
  'accept.cpp',
  'connect.cpp',
  'control.cpp',
  'create.cpp',
  'fork_mode.cpp',
  'ib_address.cpp',
  'io.cpp',
  'listen.cpp',
  'names.cpp',
  'options.cpp',
  'socket.cpp',
  'stream.cpp',
)

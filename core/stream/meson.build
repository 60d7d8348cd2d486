core_sources += files(
  'advance.cpp',
  'control.cpp',
  'data.cpp',
  'promote.cpp',
  'promotion.cpp',
  'receiver.cpp',
  'return.cpp',
  'sender.cpp',
  'stand_in.cpp',
  'tcp.cpp',
)

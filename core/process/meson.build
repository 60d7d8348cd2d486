core_sources += files(
  'descriptors.cpp',
  'epoll.cpp',
  'epoll_member.cpp',
  'epoll_set.cpp',
  'epoll_wait.cpp',
  'lifecycle.cpp',
  'poll.cpp',
  'select.cpp',
  'sockets.cpp',
  'standby.cpp',
  'table.cpp',
  'transfer.cpp',
)

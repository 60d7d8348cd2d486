core_sources += files(
  'auto_data.cpp',
  'auto_leases.cpp',
  'auto_peers.cpp',
  'auto_socket.cpp',
  'create.cpp',
  'datagram_receive.cpp',
  'datagram_socket.cpp',
  'inbox.cpp',
  'native_peers.cpp',
  'native_socket.cpp',
  'options.cpp',
  'source_address.cpp',
)

preload_sources = files(
  'aliases.cpp',
  'descriptors.cpp',
  'exec.cpp',
  'files.cpp',
  'liburing.cpp',
  'loading.cpp',
  'process.cpp',
  'receive.cpp',
  'role.cpp',
  'rsocket_api.cpp',
  'send.cpp',
  'signals.cpp',
  'sockets.cpp',
  'start_up.cpp',
  'stdio.cpp',
  'syscall.cpp',
  'threads.cpp',
  'waiting.cpp',
)

preload_library = shared_library('rspreload', preload_sources,
  dependencies: core,
  gnu_symbol_visibility: 'inlineshidden',
  link_args: [
    '-static-libstdc++',
    '-Wl,--exclude-libs,ALL',
    '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
    # One entry point calls another directly, even if a second preload defines it too.
    '-Wl,-Bsymbolic-functions',
    # See threads.cpp.
    '-Wl,--wrap=__gxx_personality_v0',
    '-Wl,-z,now',
    '-Wl,-z,nodelete',
    '-Wl,--gc-sections',
    # Gathers the small variables, away from the tables. A fork copies each page that is written.
    '-Wl,--sort-section=alignment',
    # Two mappings fewer at every process start.
    '-Wl,-z,noseparate-code',
  ],
  link_depends: 'exports.map',
  install: true,
)
install_headers('../include/rspreload.h')

core_sources = []
subdir('base')
subdir('guest')
subdir('status')
subdir('reactor')
subdir('socket')
subdir('verbs')
subdir('shm')
subdir('rc')
subdir('ud')
subdir('stream')
subdir('native')
subdir('datagram')
subdir('process')

core_library = static_library('core', core_sources,
  include_directories: root_include,
  dependencies: [boost, rdma_headers],
  gnu_symbol_visibility: 'inlineshidden',
  pic: true,
)
core = declare_dependency(
  link_with: core_library,
  include_directories: root_include,
  dependencies: [config, boost, rdma_headers, threads, dl],
)

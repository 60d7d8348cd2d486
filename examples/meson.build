import('pkgconfig').generate(
  name: 'rspreload',
  description: 'Sockets over RDMA and shared memory, with the calls of <rdma/rsocket.h>',
  libraries: ['-L${libdir}', '-lrspreload'],
)

direct_write = executable('direct-write', 'direct_write.cpp',
  link_with: preload_library, dependencies: rdma_headers, build_by_default: get_option('tests'))

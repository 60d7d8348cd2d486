# The strict stand-in for rdma-core; see fabric.hpp.
double_library = static_library('double',
  'cm_addresses.cpp',
  'cm_connections.cpp',
  'cm_ids.cpp',
  'fabric.cpp',
  'objects.cpp',
  'queue_pairs.cpp',
  'queues.cpp',
  'table.cpp',
  'transfer.cpp',
  'world.cpp',
  dependencies: core,
  override_options: ['optimization=0'],
)
verbs_double = declare_dependency(link_with: double_library, dependencies: core)

executable('rdma-cost', '../../bench/rdma_cost.cpp', dependencies: verbs_double)

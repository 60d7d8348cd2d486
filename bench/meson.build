bench_program = {'include_directories': root_include, 'build_by_default': get_option('tests')}

executable('overhead', 'overhead.cpp', dependencies: [threads, dl], kwargs: bench_program)
executable('requests', 'requests.cpp', dependencies: threads, kwargs: bench_program)
executable('scale', 'scale.cpp', kwargs: bench_program)
executable('unix-pair', 'unix_pair.cpp', kwargs: bench_program)
shared_module('rdma-counters', 'rdma_counters.cpp',
  name_prefix: '', dependencies: [rdma_headers, dl],
  kwargs: bench_program)

end_library = static_library('end', 'end.cpp',
  include_directories: root_include, override_options: test_options)
handover_end = executable('handover-end', 'end_main.cpp', link_with: [end_library, support_library],
  dependencies: [threads, dl], include_directories: root_include, override_options: test_options)
handover = executable('handover', 'director.cpp', 'matrix.cpp', 'random.cpp',
  link_with: end_library, dependencies: support, override_options: test_options)

handover_test = on_shared_memory + {'depends': on_shared_memory['depends'] + [handover_end]}
test('handover', handover, priority: sleepy, kwargs: handover_test + {
  'env': on_shared_memory['env'] + {'RSTEST_JOBS': '4', 'RSTEST_TIMEOUT': '600'}})
test('handover-kernel', handover, args: '[random]', depends: handover_end, suite: 'host', timeout: 300)

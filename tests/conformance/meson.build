conformance_sources = files(
  'backlog.cpp',
  'descriptors.cpp',
  'ending.cpp',
  'epoll.cpp',
  'epoll_order.cpp',
  'exec.cpp',
  'fork.cpp',
  'options.cpp',
  'poll.cpp',
  'promotion.cpp',
  'resources.cpp',
  'short.cpp',
  'signals.cpp',
  'transfer.cpp',
  'udp.cpp',
  'underneath.cpp',
  'waking.cpp',
)

conformance = executable('conformance', conformance_sources,
  dependencies: [support, dependency('liburing')], override_options: test_options)
test('conformance-kernel', conformance, args: '~[library]',
  depends: support_helpers, suite: 'host', timeout: 600)
test('conformance-shm', conformance, args: '~[udp]', kwargs: on_shared_memory, priority: 20)

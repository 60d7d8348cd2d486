conformance_sources = files(
  'abrupt_end.cpp',
  'any_step.cpp',
  'backlog.cpp',
  'blocked_calls.cpp',
  'buffers.cpp',
  'bystanders.cpp',
  'corking.cpp',
  'deferral.cpp',
  'descriptors.cpp',
  'ending.cpp',
  'epoll.cpp',
  'epoll_order.cpp',
  'epoll_shared.cpp',
  'epoll_silent_peer.cpp',
  'epoll_steady.cpp',
  'exec.cpp',
  'filters.cpp',
  'fork.cpp',
  'holders.cpp',
  'libraries.cpp',
  'masks.cpp',
  'meanwhile.cpp',
  'options.cpp',
  'pages.cpp',
  'piecewise.cpp',
  'poll.cpp',
  'promotion.cpp',
  'resources.cpp',
  'rings.cpp',
  'short.cpp',
  'signals.cpp',
  'splice.cpp',
  'stepped.cpp',
  'stopped_peer.cpp',
  'threads.cpp',
  'transfer.cpp',
  'udp.cpp',
  'underneath.cpp',
  'waking.cpp',
  'workers.cpp',
)

modules = []
foreach name : ['deep-bound', 'defines-close', 'defines-recv', 'defines-sigaction', 'finds-next',
                'follows-locks', 'handles-fork', 'makes-calls']
  modules += shared_module(name, 'module.cpp', cpp_args: '-D' + name.to_upper().underscorify(),
    dependencies: [dl, threads], override_options: ['b_sanitize=none'])
endforeach

conformance = executable('conformance', conformance_sources, link_depends: modules,
  dependencies: [support, dependency('liburing')], override_options: test_options)
test('conformance-kernel', conformance, args: '~[library]',
  depends: support_helpers, suite: 'host', timeout: 600)
test('conformance-shm', conformance, args: '~[udp]', kwargs: on_shared_memory, priority: 20)

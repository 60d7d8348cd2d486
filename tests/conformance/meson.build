conformance_sources = files(
  'transfer.cpp',
)

conformance = executable('conformance', conformance_sources,
  dependencies: support, override_options: test_options)
test('conformance-kernel', conformance, depends: support_helpers, suite: 'host', timeout: 600)

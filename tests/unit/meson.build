catch2_found = dependency('catch2')
catch2_args = [
  '-DRS_CATCH2_V3=@0@'.format(catch2_found.version().version_compare('>=3').to_int()),
  '-DCATCH_CONFIG_FAST_COMPILE',
]
# Tests spend their time in the library, and optimising them would triple the build.
test_options = ['optimization=0']

catch2_main = static_library('catch2_main', 'main.cpp',
  cpp_args: catch2_args, dependencies: catch2_found, override_options: test_options)
catch2 = declare_dependency(
  link_whole: catch2_main, compile_args: catch2_args, dependencies: catch2_found,
  include_directories: root_include)

# Each directory adds its test files to unit_sources.
unit_sources = []
subdir('config')
subdir('os')
subdir('shm')
subdir('stream')
subdir('status')
subdir('rc')
subdir('native')
subdir('ud')

unit_tests = executable('unit-tests', unit_sources,
  dependencies: [catch2, core], override_options: test_options)
test('unit', unit_tests, suite: 'unit', timeout: 300)

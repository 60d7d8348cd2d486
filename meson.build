project('rspreload', 'cpp',
  version: '0.2.0',
  license: 'BSD-2-Clause',
  meson_version: '>=0.58',
  default_options: [
    'cpp_std=c++20', 'buildtype=debugoptimized', 'warning_level=2', 'unity=on', 'unity_size=40',
  ],
)

cpp = meson.get_compiler('cpp')
root_include = include_directories('.', 'include')
config_dir = get_option('config_dir')

add_project_arguments(
  '-DRS_VERSION="@0@"'.format(meson.project_version()),
  '-DRS_CONFIG_DIR="@0@"'.format(config_dir),
  '-Wshadow',
  '-fno-plt',
  '-fdata-sections',
  language: 'cpp',
)

threads = dependency('threads')
dl = cpp.find_library('dl', required: false)
boost = dependency('boost')
# Headers only: rdma-core is loaded when it is first needed.
rdma_headers = [
  dependency('libibverbs').partial_dependency(compile_args: true, includes: true),
  dependency('librdmacm').partial_dependency(compile_args: true, includes: true),
]

subdir('config')
subdir('core')
subdir('preload')
subdir('scripts')
subdir('man')
install_subdir('docs', strip_directory: true, install_dir: get_option('datadir') / 'doc/rspreload')
subdir('examples')
subdir('bench')
if get_option('tools')
  subdir('tools')
endif
if get_option('tests')
  subdir('tests')
endif

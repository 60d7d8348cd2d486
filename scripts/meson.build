rsocket_run = configure_file(
  input: 'rsocket-run',
  output: 'rsocket-run',
  configuration: {
    'version': meson.project_version(),
    'prefix': get_option('prefix'),
    'libdir': get_option('libdir'),
    'libexecdir': get_option('libexecdir'),
  },
  install_dir: get_option('bindir'),
  install_mode: 'rwxr-xr-x',
)

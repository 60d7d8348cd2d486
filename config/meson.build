config_library = static_library('config',
  'condition.cpp', 'file.cpp', 'program_word.cpp', 'rules.cpp', 'script.cpp', 'settings.cpp',
  'text.cpp',
  include_directories: root_include,
  dependencies: boost,
  gnu_symbol_visibility: 'inlineshidden',
  pic: true,
)
config = declare_dependency(link_with: config_library, include_directories: root_include)

# A sample only: an install never touches the configuration directory.
install_data('preload_config', install_dir: get_option('datadir') / 'doc/rspreload/examples')

tools_common = declare_dependency(
  link_with: static_library('tools_common', 'common/system.cpp', 'common/tcp_bytes.cpp',
    include_directories: root_include),
  dependencies: config,
)

rsocket_stat = executable('rsocket-stat',
  'stat/board_reader.cpp',
  'stat/json.cpp',
  'stat/main.cpp',
  'stat/network.cpp',
  'stat/options.cpp',
  'stat/process.cpp',
  'stat/prometheus.cpp',
  'stat/rows.cpp',
  'stat/switch.cpp',
  'stat/table.cpp',
  dependencies: [tools_common, dependency('CLI11'), dependency('nlohmann_json')],
  install: true,
)

rsocket_check = executable('rsocket-check',
  'check/host.cpp',
  'check/main.cpp',
  'check/reach.cpp',
  'check/settings.cpp',
  dependencies: [tools_common, rdma_headers, dl],
  install: true,
  install_dir: get_option('libexecdir') / 'rspreload',
)

rsocket_fabric = executable('rsocket-fabric',
  'fabric/client.cpp',
  'fabric/connection.cpp',
  'fabric/diagnosis.cpp',
  'fabric/main.cpp',
  'fabric/options.cpp',
  'fabric/protocol.cpp',
  'fabric/server.cpp',
  dependencies: [tools_common, boost, dependency('CLI11')],
  install: true,
)

install_data(
  'completion/rsocket-fabric.bash', 'completion/rsocket-run.bash', 'completion/rsocket-stat.bash',
  rename: ['rsocket-fabric', 'rsocket-run', 'rsocket-stat'],
  install_dir: get_option('datadir') / 'bash-completion/completions',
)

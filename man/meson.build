install_man('librspreload.7', 'preload_config.5', 'rsocket-run.1')
if get_option('tools')
  install_man('rsocket-fabric.1', 'rsocket-stat.1')
endif

test('cpython', find_program('run.py'), args: preload_library,
  suite: 'host', timeout: 1500, priority: sleepy)

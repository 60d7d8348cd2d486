test('model', find_program('check.sh'), suite: 'host', timeout: 600, priority: 40)

test('model', find_program('check.sh'), suite: 'host', timeout: 300, priority: 40)

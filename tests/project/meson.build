test('structure', find_program('/usr/bin/python3', 'python3'),
  args: ['-B', files('structure.py')], suite: 'host')

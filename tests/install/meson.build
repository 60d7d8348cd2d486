# Each builds the product again, from the last commit.
foreach name, seconds : {'package': 200, 'clone': 100, 'cross': 80, 'old_glibc': 60}
  test('install-' + name, find_program(name + '.sh'),
    suite: 'install', timeout: 1500, priority: seconds)
endforeach

# Each builds the product again, from the last commit.
foreach name, seconds : {'package': 90, 'clone': 25, 'cross': 120, 'old_glibc': 35}
  test('install-' + name, find_program(name + '.sh'),
    suite: 'install', timeout: 1500, priority: seconds)
endforeach

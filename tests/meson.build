# Meson starts the tests of highest priority first, so a test's priority is roughly its length in
# seconds. Those that mostly sleep go before all, while CI has other work for the cores.
sleepy = 1000

subdir('double')
subdir('unit')
subdir('double/cases')
subdir('support')
subdir('conformance')
subdir('differential')
subdir('handover')
subdir('stress')
subdir('faults')
subdir('programs')
subdir('containers')
subdir('lab')
subdir('cpython')
subdir('fuzz')
subdir('cli')
subdir('project')
subdir('install')
subdir('model')

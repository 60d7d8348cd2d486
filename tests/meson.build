subdir('unit')
subdir('lab')
subdir('support')
subdir('conformance')

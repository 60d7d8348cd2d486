subdir('unit')
subdir('lab')

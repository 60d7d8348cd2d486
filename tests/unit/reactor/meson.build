unit_sources += files('cpu_quota.cpp')

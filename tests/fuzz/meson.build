# A target is NAME.cpp, which defines LLVMFuzzerTestOneInput, with optional seeds in corpus/NAME/.
#
# Under Clang with -Dcpp_args=-fsanitize=fuzzer-no-link each is a libFuzzer program, and its test is
# a short seeded run. In any other build replay.cpp feeds it the seeds and simple mutations.
fuzz_targets = {
  # name: further sources
  'config': [],
  'rc_hello': [],
  'rc_messages': [],
  'datagram': [],
  'shm_ring': [],
  'shm_hello': [],
}

libfuzzer = '-fsanitize=fuzzer-no-link' in get_option('cpp_args')
if libfuzzer
  fuzz_driver = declare_dependency(link_args: '-fsanitize=fuzzer')
else
  fuzz_driver = declare_dependency(
    link_whole: static_library('replay', 'replay.cpp', override_options: test_options))
endif

foreach name, sources : fuzz_targets
  fuzzer = executable('fuzz-' + name, name + '.cpp', sources,
    dependencies: [core, fuzz_driver], override_options: test_options)
  seeds = meson.current_source_dir() / 'corpus' / name
  fuzz_args = import('fs').is_dir(seeds) ? [seeds] : []
  if libfuzzer
    # libFuzzer writes what it finds to its first directory, which must not be the source tree's.
    found = meson.current_build_dir() / 'found-' + name
    run_command('mkdir', '-p', found, check: true)
    fuzz_args = ['-seed=1', '-max_total_time=6', '-max_len=4096', found] + fuzz_args
  endif
  test('fuzz-' + name, fuzzer, args: fuzz_args, suite: ['unit', 'fuzz'], timeout: 300)
endforeach

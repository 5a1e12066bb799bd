cmocka = dependency('cmocka')

# Set-up that some tests share.
helpers = {
  'checkpoint': ['unit/ps/saving.c'],
  'checkpoint_damage': ['unit/ps/saving.c'],
  'save_txn': ['unit/ps/saving.c'],
  'fleet': ['unit/ps/test_job.c'],
  'paddle_line': ['unit/ps/saving.c'],
  'training_modes': ['unit/ps/test_job.c'],
}
threaded = ['background_read', 'fleet', 'log_index', 'logfile', 'sink', 'training_modes', 'ps_client']

foreach name : run_command(list, 'cd "$MESON_SOURCE_ROOT/tests/unit"; ls test_*.c | sed "s/^test_//; s/.c$//" | grep -vx membership', check: true).stdout().split()
  sources = ['unit' / 'test_' + name + '.c'] + helpers.get(name, [])
  test(
    name,
    executable(
      'test_' + name,
      sources,
      c_args: '-DFIXTURES="@0@"'.format(meson.current_source_dir() / 'fixtures'),
      dependencies: [submit, convert, cmocka],
      link_args: name == 'save_txn' ? '-Wl,--wrap=dir_list,--wrap=dir_read' : [],
    ),
    suite: name in threaded ? ['unit', 'threaded'] : 'unit',
    timeout: 120,
  )
endforeach

simulation = files(run_command(list, 'cd "$MESON_SOURCE_ROOT/tests"; ls unit/simulation/*.c', check: true).stdout().split())
test(
  'membership',
  executable('test_membership', 'unit/test_membership.c', simulation, dependencies: [core, cmocka]),
  suite: 'unit',
  timeout: 600,
)

# Without libFuzzer the targets are only declared, which gives clang-tidy their commands.
foreach name : run_command(list, 'cd "$MESON_SOURCE_ROOT/tests/fuzz"; ls fuzz_*.c | sed "s/^fuzz_//; s/.c$//"', check: true).stdout().split()
  source = ['fuzz' / 'fuzz_' + name + '.c'] + (name == 'slots' ? slot_reader : [])
  if not get_option('fuzz')
    static_library('fuzz_' + name, source, dependencies: [submit, convert], build_by_default: false)
    continue
  endif
  test(
    name,
    executable(
      'fuzz_' + name,
      source,
      dependencies: [submit, convert],
      link_args: '-fsanitize=fuzzer',
    ),
    args: [
      '-max_len=2048',
      '-dict=' + meson.current_source_dir() / 'fuzz/words.dict',
      meson.project_build_root() / 'corpus' / name,
    ],
    suite: 'fuzz',
    timeout: 0,
  )
endforeach

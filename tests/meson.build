cmocka = dependency('cmocka')

foreach name : [
  'backlog',
  'base',
  'console',
  'diagnosis',
  'fleet_desc',
  'lifecycle',
  'message',
  'numa',
  'options',
  'restarts',
  'rows',
  'rules',
  'session',
  'shard',
  'sink',
  'tables',
  'verdict',]
  test(
    name,
    executable('test_' + name, 'unit' / 'test_' + name + '.c', dependencies: [ps, cmocka]),
    suite: name in ['sink', 'tables'] ? ['unit', 'threaded'] : 'unit',
    timeout: 120,
  )
endforeach

simulation = files(
  'unit/simulation/cluster.c',
  'unit/simulation/coordinators.c',
  'unit/simulation/machines.c',
  'unit/simulation/network.c',
)
test(
  'membership',
  executable('test_membership', 'unit/test_membership.c', simulation, dependencies: [core, cmocka]),
  suite: 'unit',
  timeout: 600,
)

# Without libFuzzer the targets are only compiled, which keeps them in the linters' sight.
foreach name : [
  'command_line',
  'error_file',
  'etcd',
  'fleet_desc',
  'messages',
  'output',
  'requests','session',
  'values',
]
  source = 'fuzz' / 'fuzz_' + name + '.c'
  if not get_option('fuzz')
    static_library('fuzz_' + name, source, dependencies: ps)
    continue
  endif
  test(
    name,
    executable('fuzz_' + name, source, dependencies: ps,link_args: '-fsanitize=fuzzer'),
    args: ['-seed=1', '-max_len=2048', '-dict=' + meson.current_source_dir() / 'fuzz/words.dict'],
    suite: 'fuzz',
    timeout: 0,
  )
endforeach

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
threaded = [
  'background_read',
  'fleet',
  'log_index',
  'logfile',
  'ps_client',
  'shared_helpers',
  'sink',
  'training_modes',
]

foreach name : [
  'array',
  'background_read',
  'backlog',
  'barrier',
  'barrier_simulation',
  'base',
  'checkpoint',
  'checkpoint_damage',
  'console',
  'diagnosis',
  'dir_lock',
  'failure_report',
  'fields',
  'fleet',
  'fleet_desc',
  'hang_clock',
  'hash_table',
  'heartbeats',
  'history',
  'key_batch',
  'keys',
  'known_errors',
  'line_table',
  'log_index',
  'logfile',
  'message',
  'metrics',
  'numa',
  'options',
  'paddle_line',
  'paddlerec',
  'progress',
  'ps_client',
  'python_source',
  'restarts',
  'resume',
  'root_cause',
  'rules',
  'runner_fsm',
  'save_txn',
  'session',
  'settings',
  'shard',
  'shared_helpers',
  'sink',
  'slurm',
  'sparse_table',
  'ssh',
  'stack_comparison',
  'state_image',
  'state_protocol',
  'straggler',
  'submission',
  'subprocess',
  'tcp_store',
  'traceback',
  'training_modes',
  'yaml',
]
  sources = ['unit' / 'test_' + name + '.c'] + helpers.get(name, [])
  test(
    name,
    executable(
      'test_' + name,
      sources,
      c_args: '-DFIXTURES="@0@"'.format(meson.current_source_dir() / 'fixtures'),
      dependencies: [submit, convert, cmocka],
      build_by_default: false,
      link_args: name == 'save_txn' ? '-Wl,--wrap=dir_list,--wrap=dir_read' : [],
    ),
    suite: name in threaded ? ['unit', 'threaded'] : 'unit',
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
  executable(
    'test_membership',
    'unit/test_membership.c',
    simulation,
    dependencies: [core, cmocka],
    build_by_default: false,
  ),
  suite: 'unit',
  timeout: 600,
)

# Without libFuzzer the targets are only declared, which gives clang-tidy their commands.
foreach name : [
  'checkpoint',
  'command_line',
  'config_json',
  'control',
  'error_file',
  'etcd',
  'failure',
  'file_archive',
  'fleet_desc',
  'framing',
  'handover',
  'heartbeats',
  'history',
  'http',
  'kubernetes',
  'log_requests',
  'log_responses',
  'messages',
  'opt_info',
  'output',
  'progress',
  'ps_handshake',
  'python_memory',
  'python_source',
  'requests',
  'resume',
  'session',
  'slots',
  'slurm',
  'ssh',
  'stack_report',
  'status',
  'submission',
  'tcp_store',
  'values',
  'yaml',
]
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

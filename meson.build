project(
  'longboat',
  version: '0.1.0',
  meson_version: '>=0.61',
  default_options: ['c_std=c11', 'warning_level=2', 'buildtype=debugoptimized'],
)

name_packages = [find_program('scripts/system-packages'), 'name']
if not add_languages('c', native: false, required: false)
  error('No C compiler works.', run_command(name_packages, 'gcc', 'libc6-dev', check: true).stdout())
endif

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-D_FILE_OFFSET_BITS=64',
  '-DLONGBOAT_VERSION="@0@"'.format(meson.project_version()),
  cc.get_supported_arguments(
    '-Wconversion',
    '-Wformat=2',
    '-Wmissing-prototypes',
    '-Wshadow',
    '-Wstrict-prototypes',
    '-Wvla',
    '-Wno-missing-field-initializers',
    '-fno-sanitize-recover=all',
    '-fstack-protector-strong',
  ),
  language: 'c',
)
if get_option('fuzz')
  add_project_arguments('-fsanitize=fuzzer-no-link', language: 'c')
endif

# The program links its libraries statically where the system has an archive, so that it needs only
# libc and can be copied to another host. Debian 12 calls libuv's archive uv_a. Not all archives are
# position-independent, so liblongboat links the shared libraries.
libraries = [dependency('threads'), cc.find_library('dl', required: false), cc.find_library('m')]
shared_libraries = [dependency('threads')]
missing = []
foreach wanted : [
  ['libuv1-dev', 'libuv', 'uv.h', ['uv', 'uv_a']],
  ['libjansson-dev', 'jansson', 'jansson.h', ['jansson']],
  ['libsodium-dev', 'libsodium', 'sodium.h', ['sodium']],
  ['zlib1g-dev', 'zlib', 'zlib.h', ['z']],
]
  shared = dependency(wanted[1], required: false)
  # The archive that goes with the headers comes before the system's.
  directories = shared.found() ? [shared.get_variable(pkgconfig: 'libdir', default_value: '/usr/lib')] : []
  if not shared.found()
    shared = cc.find_library(wanted[3][0], required: false)
  endif
  if not shared.found() or not cc.check_header(wanted[2], args: '-D_GNU_SOURCE', dependencies: shared)
    missing += wanted[0]
  endif
  found = dependency('', required: false)
  foreach archive : wanted[3]
    if not found.found() and cc.has_header(wanted[2])
      found = cc.find_library(archive, dirs: directories, static: true, required: false)
    endif
  endforeach
  libraries += found.found() ? found : shared
  shared_libraries += shared
endforeach
# Only the program reads YAML.
yaml = cc.find_library('yaml', static: true, required: false)
if not yaml.found()
  yaml = cc.find_library('yaml', required: false)
endif
if not yaml.found() or not cc.check_header('yaml.h')
  missing += 'libyaml-dev'
endif
libraries += yaml
if not cc.check_header('xxhash.h')
  missing += 'libxxhash-dev'
endif
if missing != []
  error(run_command(name_packages, missing, check: true).stdout())
endif

subdir('src/observe/page')
subdir('src')

longboat = executable('longboat', cli_sources, dependencies: [submit, convert], install: true)

exports = meson.current_source_dir() / 'src/ps/exports.map'
liblongboat = shared_library(
  'longboat',
  link_whole: ps_library,
  link_with: base_library,
  dependencies: [shared_libraries, mathematics],
  # It has a handler for the process's exit, and so must never be unloaded.
  link_args: ['-Wl,--version-script=' + exports, '-Wl,-z,nodelete'],
  # On an ssh host, this leads it and no other program to the libraries that came with it.
  build_rpath: '$ORIGIN/../longboat.libs',
  install_rpath: '$ORIGIN/../longboat.libs',
  link_depends: exports,
  version: meson.project_version(),
  # It changes only if programs that were built against an earlier release would break.
  soversion: 0,
  install: not get_option('python'),
)
if not get_option('python')
  install_headers(
    'include/longboat/config.h',
    'include/longboat/fleet.h',
    'include/longboat/heartbeat.h',
    'include/longboat/state.h',
    subdir: 'longboat',
  )
  import('pkgconfig').generate(
    name: 'longboat',
    description: 'Longboat\'s training state, parameter server, heartbeats and job configuration',
    libraries: ['-L${libdir}', '-llongboat'],
  )
endif

slot_reader = files('examples/ctr/slots.c')
executable(
  'ctr-fm',
  'examples/ctr/checkpoints.c',
  'examples/ctr/files.c',
  'examples/ctr/fm.c',
  'examples/ctr/main.c',
  'examples/ctr/options.c',
  slot_reader,
  include_directories: 'include',
  link_with: liblongboat,
  dependencies: [dependency('threads'), mathematics],
  build_by_default: not get_option('python'),
)

executable('bench-worker', 'bench/worker.c', build_by_default: false)
executable('bench-peers', 'bench/peers.c', dependencies: core, build_by_default: false)
executable('bench-store-clients', 'bench/store_clients.c', dependencies: core, build_by_default: false)
executable('bench-tables', 'bench/tables.c', dependencies: ps, build_by_default: false)

if get_option('python')
  subdir('python')
endif

if meson.can_run_host_binaries()
  # A wheel's data directory is the environment's root, not its share directory.
  datadir = get_option('python') ? get_option('datadir') / 'share' : get_option('datadir')
  foreach page : [
    [['man'], 'longboat.1', datadir / 'man/man1'],
    [['completion', 'bash'], 'longboat.bash', datadir / 'bash-completion/completions'],
    [['completion', 'zsh'], '_longboat', datadir / 'zsh/site-functions'],
    [['completion', 'fish'], 'longboat.fish', datadir / 'fish/vendor_completions.d'],
  ]
    custom_target(
      output: page[1],
      command: [longboat, page[0]],
      capture: true,
      install: true,
      install_dir: page[2],
    )
  endforeach
endif

if get_option('tests')
  subdir('tests')
endif

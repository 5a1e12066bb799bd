subdir('base')
subdir('job')
subdir('rendezvous')
subdir('observe')
subdir('supervise')
subdir('submit')
subdir('ps')
subdir('state')
subdir('cli')

core_sources = job_sources + rendezvous_sources + observe_sources + supervise_sources
ps_sources += state_sources + files('config/config.c', 'heartbeat/heartbeat.c')

headers = declare_dependency(include_directories: ['.', '../include'])
foreach library : shared_libraries
  headers = [headers, library.partial_dependency(compile_args: true, includes: true)]
endforeach
mathematics = cc.find_library('m')

base_library = static_library('base', base_sources, dependencies: headers)
base = declare_dependency(link_with: base_library, dependencies: [headers, libraries])

# The rules' loops are to be vectorised, and with no fused multiply-add all machines get the same bits.
ps_library = static_library(
  'ps',
  ps_sources,
  c_args: [
    '-ffp-contract=off',
    '-fno-math-errno',
    '-fno-trapping-math',
    '-fno-semantic-interposition',
  ],
  dependencies: headers,
  override_options: ['optimization=3'],
)
ps = declare_dependency(link_with: [ps_library, base_library], dependencies: [base, mathematics])

shim = custom_target(
  output: 'shim_files.c',
  depfile: 'shim_files.d',
  command: [
    find_program('../scripts/embed'),
    meson.project_source_root() / 'python/standby',
    '@OUTPUT@',
    '@DEPFILE@',
    'supervise/standby/shim.h',
    'shim_file',
  ],
)

startup_files = custom_target(
  output: 'startup_files.c',
  depfile: 'startup_files.d',
  command: [
    find_program('../scripts/embed'),
    meson.project_source_root() / 'python/startup',
    '@OUTPUT@',
    '@DEPFILE@',
    'supervise/startup.h',
    'startup_file',
  ],
)

core = declare_dependency(
  link_with: static_library(
    'core',
    [core_sources, shim, startup_files],
    link_with: [ps_library, base_library],
    dependencies: headers,
  ),
  dependencies: ps,
)

package_files = custom_target(
  output: 'package_files.c',
  depfile: 'package_files.d',
  command: [
    find_program('../scripts/embed'),
    meson.project_source_root() / 'python/longboat',
    '@OUTPUT@',
    '@DEPFILE@',
    'submit/ssh/package_files.h',
    'package_file',
  ],
)

submit = declare_dependency(
  link_with: static_library('submit', [submit_sources, package_files], dependencies: headers),
  dependencies: core,
)

convert = declare_dependency(
  link_with: static_library('convert', convert_sources, dependencies: headers),
  dependencies: ps,
)

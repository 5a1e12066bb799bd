python = import('python').find_installation()
package = python.get_install_dir(pure: false) / 'longboat'

python.install_sources(
  'longboat/__init__.py',
  'longboat/__main__.py',
  'longboat/_adapter.py',
  'longboat/_attributes.py',
  'longboat/_batches.py',
  'longboat/_epoch.py',
  'longboat/_generators.py',
  'longboat/_heartbeat.py',
  'longboat/_layers.py',
  'longboat/_library.py',
  'longboat/_lightning_loop.py',
  'longboat/_lightning_pieces.py',
  'longboat/_loaders.py',
  'longboat/_location.py',
  'longboat/_native.py',
  'longboat/_opt_info.py',
  'longboat/_runs.py',
  'longboat/_state_ddp.py',
  'longboat/_state_decoder.py',
  'longboat/_state_encoder.py',
  'longboat/_state_keeper.py',
  'longboat/_state_native.py',
  'longboat/_state_paddle.py',
  'longboat/_state_tensors.py',
  'longboat/_state_torch.py',
  'longboat/_state_torch_tensors.py',
  'longboat/_tracked_loader.py',
  'longboat/_trainer_checkpoints.py',
  'longboat/_trainer_loop.py',
  'longboat/config.py',
  'longboat/fleet.py',
  'longboat/lightning.py',
  'longboat/paddle.py',
  'longboat/py.typed',
  'longboat/state.py',
  'longboat/tables.py',
  'longboat/tickets.py',
  'longboat/torch.py',
  'longboat/transformers.py',
  pure: false,
  subdir: 'longboat',
)

# `python -m longboat` runs this copy, since where pip puts commands depends on how it was called.
custom_target(
  input: longboat,
  output: 'longboat-program',
  command: ['cp', '@INPUT@', '@OUTPUT@'],
  install: true,
  install_dir: package,
)

custom_target(
  input: liblongboat,
  output: 'liblongboat.so',
  command: ['cp', '@INPUT@', '@OUTPUT@'],
  install: true,
  install_dir: package,
)

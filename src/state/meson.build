state_sources = files(
  'blocks.c',
  'blocks_avx2.c',
  'committer.c',
  'cuda.c',
  'directory.c',
  'holder.c',
  'image.c',
  'launcher_link.c',
  'leader.c',
  'message.c',
  'node_conn.c',
  'pacer.c',
  'reader.c',
  'restore.c',
  'saved_parts.c',
  'slot_maps.c',
  'slots.c',
  'staging.c',
  'state.c',
  'writer.c',
)

convert_sources += files(
  'convert/catalog.c',
  'convert/export.c',
  'convert/torch_file.c',
)

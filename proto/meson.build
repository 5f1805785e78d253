wire = custom_target(
  'wire',
  input: 'expertd.proto',
  output: ['expertd.pb-c.c', 'expertd.pb-c.h'],
  command: [find_program('protoc-c'), '--proto_path=@CURRENT_SOURCE_DIR@', '--c_out=@OUTDIR@', 'expertd.proto'],
)

proto = declare_dependency(
  link_with: static_library(
    'proto',
    'address.c', 'channel.c', 'exchange.c', 'pace.c', 'run_stats.c', wire,
    dependencies: [base, protobuf],
    gnu_symbol_visibility: 'hidden',
  ),
  sources: wire[1],
  dependencies: [base, protobuf],
)

xxhash = dependency('libxxhash')
stored = declare_dependency(
  link_with: static_library('stored', 'stored.c', dependencies: [proto, xxhash]),
  dependencies: [proto, xxhash],
)

install_data('expertd.proto', install_dir: get_option('datadir') / 'expertd')

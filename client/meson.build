xxhash_inline = xxhash.partial_dependency(compile_args: true)
descriptors = declare_dependency(
  link_with: static_library('descriptors', 'files/descriptor.c', dependencies: base, gnu_symbol_visibility: 'hidden'),
)

# Everything that the libraries share. Each library's version script decides what it exports.
client = declare_dependency(
  link_whole: static_library(
    'client',
    'lib/catalog.c', 'lib/catalog_messages.c', 'lib/client.c', 'lib/connection.c', 'lib/extent_hash.c',
    'lib/file_view.c', 'lib/file_watch.c', 'lib/mappings.c', 'lib/reports.c', 'lib/request.c', 'lib/slice_hashes.c',
    'files/mirror_list.c', 'files/weights_file.c',
    'formats/gguf.c', 'formats/gguf_model.c', 'formats/model_stores.c',
    dependencies: [proto, xxhash_inline],
    gnu_symbol_visibility: 'hidden',
  ),
  dependencies: [descriptors, proto],
)

libexpertd = shared_library(
  'expertd',
  dependencies: client,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'lib/libexpertd.map',
  link_depends: 'lib/libexpertd.map',
  version: meson.project_version(),
  install: true,
)
install_headers('lib/include/expertd.h')
pkgconfig = import('pkgconfig')
pkgconfig.generate(
  libexpertd,
  description: 'Expert weights from the shared arena of the expertd daemon',
)

flags = declare_dependency(
  link_with: static_library(
    'flags',
    'flags/command.c', 'flags/corrections.c', 'flags/program_help.c', 'flags/tuned_command.c',
    'sizing/batch.c', 'sizing/context.c', 'sizing/sizing.c', 'sizing/tuning.c',
    dependencies: proto,
    gnu_symbol_visibility: 'hidden',
  ),
  dependencies: libm,
)

scores = declare_dependency(
  link_with: static_library('scores', 'routing/scores.c', dependencies: base, gnu_symbol_visibility: 'hidden'),
  dependencies: libm,
)

subdir('kernels')
subdir('llama')

libexpertd_llama = shared_library(
  'expertd-llama',
  llama_sources,
  dependencies: [client, flags, kernels, scores, xxhash_inline],
  gnu_symbol_visibility: 'hidden',
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'llama/libexpertd-llama.map',
  link_depends: 'llama/libexpertd-llama.map',
  install: true,
)

# Kept out of the two libraries above, which live in other people's processes and link little.
safetensors = declare_dependency(
  link_with: static_library(
    'safetensors',
    'formats/numbers.c', 'formats/safetensors.c',
    dependencies: [base, json_c, xxhash_inline],
    gnu_symbol_visibility: 'hidden',
  ),
  dependencies: [base, descriptors, json_c, libm],
)
libdir_from_bindir = run_command(
  'realpath', '--canonicalize-missing', '--no-symlinks',
  '--relative-to', get_option('prefix') / get_option('bindir'), get_option('prefix') / get_option('libdir'),
  check: true,
).stdout().strip()

subdir('mx')
subdir('ctl')
executable('expertctl', 'ctl/main.c', dependencies: commands, install: true)
executable(
  'prompt-saver',
  'ctl/prompt_saver.c',
  dependencies: commands,
  install: true,
  install_dir: get_option('libdir') / 'expertd',
)
foreach name : ['signal-witness', 'wrapper']
  executable(
    name,
    'ctl' / name.underscorify() + '.c',
    include_directories: top,
    override_options: ['b_sanitize=none'],
    install: true,
    install_dir: get_option('libdir') / 'expertd',
  )
endforeach

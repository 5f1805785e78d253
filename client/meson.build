xxhash_inline = xxhash.partial_dependency(compile_args: true)
descriptors = declare_dependency(
  link_with: static_library('descriptors', 'files/descriptor.c', dependencies: base, gnu_symbol_visibility: 'hidden'),
)

# Everything that the libraries share. Each library's version script decides what it exports.
client = declare_dependency(
  link_whole: static_library(
    'client',
    'lib/catalog.c', 'lib/client.c', 'lib/connection.c', 'lib/digest.c', 'lib/file_view.c', 'lib/helpers.c',
    'lib/ledger.c', 'lib/mappings.c',
    'lib/mirrors.c', 'lib/prefetch.c', 'lib/request.c', 'lib/spinner.c', 'lib/timing.c', 'lib/watch.c',
    'files/kept_file.c', 'files/mirror_list.c',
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
    'flags/command.c', 'flags/config_ini.c', 'flags/corrections.c', 'flags/names.c', 'flags/program_help.c',
    'flags/stock.c', 'flags/tuned.c',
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

libexpertd_llama = shared_library(
  'expertd-llama',
  'llama/elf_symbols.c', 'llama/ggml.c', 'llama/notice.c', 'llama/saver.c', 'llama/slots.c', 'llama/symbols.c',
  'llama/attach/devices.c', 'llama/attach/discovery.c', 'llama/attach/gpus.c', 'llama/attach/graph.c',
  'llama/attach/hooks_exec.c', 'llama/attach/hooks_files.c', 'llama/attach/hooks_llama.c', 'llama/attach/hooks_main.c',
  'llama/attach/hooks_memory.c', 'llama/attach/integrated.c', 'llama/attach/routers.c',
  'llama/load/dense.c', 'llama/load/fixed_parts.c', 'llama/load/loading.c',
  'llama/load/registry.c', 'llama/load/repacking.c', 'llama/load/rows.c', 'llama/load/token.c',
  'llama/compute/attention_kernel.c', 'llama/compute/attention_nodes.c',
  'llama/compute/direct.c', 'llama/compute/kernel.c', 'llama/compute/matmul.c', 'llama/compute/gathered.c',
  'llama/compute/rounds.c', 'llama/compute/routing.c', 'llama/compute/session.c', 'llama/compute/dense_matmul.c',
  'llama/compute/expert_sums.c', 'llama/compute/replacements.c',
  'llama/compute/held.c', 'llama/compute/runner.c', 'llama/compute/thread_count.c', 'llama/compute/threads.c',
  'llama/prefetch/lookahead.c', 'llama/prefetch/router.c', 'llama/prefetch/streaming.c',
  'llama/upload/staging.c', 'llama/upload/uploads.c',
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
mx_checkpoint = declare_dependency(
  link_whole: static_library(
    'mx-checkpoint',
    'mx/architectures.c', 'mx/checkpoint.c', 'mx/config.c', 'mx/names.c',
    include_directories: 'lib/include',
    dependencies: safetensors,
    gnu_symbol_visibility: 'hidden',
  ),
  include_directories: 'lib/include',
  dependencies: safetensors,
)

libdir_from_bindir = run_command(
  'realpath', '--canonicalize-missing', '--no-symlinks',
  '--relative-to', get_option('prefix') / get_option('bindir'), get_option('prefix') / get_option('libdir'),
  check: true,
).stdout().strip()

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

subdir('mx')

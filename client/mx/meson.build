mx_checkpoint = declare_dependency(
  link_whole: static_library(
    'mx-checkpoint',
    'checkpoint.c', 'config.c',
    include_directories: '../lib/include',
    dependencies: safetensors,
    gnu_symbol_visibility: 'hidden',
  ),
  include_directories: '../lib/include',
  dependencies: safetensors,
)

mx_loops = []
foreach name, arguments : {'portable': []} + isa_flags
  mx_loops += static_library(
    'mx-' + name,
    'loops/@0@.c'.format(name),
    c_args: arguments + '-ffp-contract=fast',
    dependencies: mx_checkpoint.partial_dependency(includes: true, compile_args: true),
    gnu_symbol_visibility: 'hidden',
  )
endforeach

libexpertd_mx = shared_library(
  'expertd-mx',
  'batch.c', 'block.c', 'engine.c', 'fp8.c', 'layer.c', 'mlp.c', 'router.c',
  dependencies: [mx_checkpoint, scores],
  link_with: [libexpertd, mx_loops],
  gnu_symbol_visibility: 'hidden',
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'libexpertd-mx.map',
  link_depends: 'libexpertd-mx.map',
  version: meson.project_version(),
  install: true,
  install_rpath: '$ORIGIN',
)
install_headers('expertd-mx.h')
pkgconfig.generate(libexpertd_mx, requires: libexpertd, description: 'The MoE layers of FP8 checkpoints, on the CPU')

executable(
  'expertd-mlp',
  'tool/block.c', 'tool/case.c', 'tool/choice.c', 'tool/main.c',
  dependencies: safetensors,
  include_directories: '../lib/include',
  link_with: [libexpertd, libexpertd_mx],
  install: true,
  install_rpath: '$ORIGIN' / libdir_from_bindir,
)

# Everything that the libraries share. Each library's version script decides what it exports.
client = declare_dependency(
  link_whole: static_library(
    'client',
    'lib/catalog.c', 'lib/client.c', 'lib/link.c', 'lib/request.c', 'lib/views.c',
    'formats/gguf.c', 'formats/gguf_model.c',
    dependencies: proto,
    gnu_symbol_visibility: 'hidden',
  ),
  dependencies: proto,
)

libexpertd = shared_library(
  'expertd',
  dependencies: client,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'lib/libexpertd.map',
  link_depends: 'lib/libexpertd.map',
  version: meson.project_version(),
  install: true,
)
install_headers('lib/expertd.h')
import('pkgconfig').generate(
  libexpertd,
  description: 'Expert weights from the shared arena of the expertd daemon',
)

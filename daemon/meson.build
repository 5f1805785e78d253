server_needs = [cache, config, stored, dependency('liburing'), dependency('libsystemd')]
server = declare_dependency(
  link_with: static_library(
    'server',
    'admin.c', 'dispatch.c', 'listener.c', 'peer.c', 'schedule.c', 'server.c', 'settings.c', 'stats.c',
    'base/log.c',
    'io/identity.c', 'io/model_file.c', 'io/reader.c', 'io/workers.c',
    'memory/arena.c', 'memory/sealed_memfd.c',
    'model/catalog_upload.c', 'model/model_state.c', 'model/models.c', 'model/pins.c', 'model/state_files.c',
    dependencies: server_needs,
  ),
  dependencies: server_needs,
)

executable('expertd', 'main.c', dependencies: server, install: true)

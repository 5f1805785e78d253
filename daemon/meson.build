# No I/O in here, so that tests and the simulator can link the code that the daemon runs.
cache = declare_dependency(
  link_with: static_library(
    'cache',
    'cache/allocator.c', 'cache/cache.c', 'cache/errands.c', 'cache/forecast.c', 'cache/store.c',
    'cache/upkeep.c',
    dependencies: base,
  ),
  dependencies: base,
)

server_needs = [cache, config, stored, dependency('liburing'), dependency('libsystemd')]
server = declare_dependency(
  link_with: static_library(
    'server',
    'admin.c', 'arena.c', 'dispatch.c', 'dossier.c', 'dossier_files.c', 'draft.c', 'identity.c',
    'listener.c', 'log.c',
    'models.c', 'peer.c', 'pins.c', 'reader.c', 'schedule.c', 'server.c', 'settings.c', 'shared.c', 'source.c',
    'stats.c', 'workers.c',
    dependencies: server_needs,
  ),
  dependencies: server_needs,
)

executable('expertd', 'main.c', dependencies: server, install: true)

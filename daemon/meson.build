# No I/O in here, so that tests and the simulator can link the code that the daemon runs.
cache = declare_dependency(
  link_with: static_library(
    'cache',
    'cache/allocator.c', 'cache/cache.c', 'cache/forecast.c', 'cache/store.c',
    dependencies: base,
  ),
  dependencies: base,
)

expertd = executable(
  'expertd',
  'arena.c', 'dispatch.c', 'draft.c', 'listener.c', 'log.c', 'main.c', 'models.c', 'peer.c', 'reader.c',
  'server.c', 'settings.c', 'shared.c', 'source.c', 'stats.c', 'workers.c',
  dependencies: [cache, proto, dependency('liburing'), dependency('libsystemd'), dependency('inih')],
  install: true,
)

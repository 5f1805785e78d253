# No I/O in here, so that tests and the simulator can link the code that the daemon runs.
cache = declare_dependency(
  link_with: static_library(
    'cache',
    'allocator.c', 'background.c', 'cache.c', 'compaction.c', 'policy.c', 'store.c',
    dependencies: base,
  ),
  dependencies: base,
)

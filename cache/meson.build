# No I/O in here, so that tests and the simulator can link the code that the daemon runs.
is_debug_build = get_option('optimization') in ['0', 'g', '1']
cache = declare_dependency(
  link_with: static_library(
    'cache',
    'allocator.c', 'background.c', 'clients.c', 'compaction.c', 'core.c', 'growth.c', 'models.c', 'order.c', 'policy.c',
    'queues.c', 'reclaim.c', 'requests.c', 'store.c',
    c_args: '-DCHECK_CACHE=@0@'.format(is_debug_build.to_int()),
    dependencies: base,
  ),
  dependencies: base,
)

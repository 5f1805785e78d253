server_needs = [cache, config, stored, dependency('liburing'), dependency('libsystemd')]
server = declare_dependency(
  link_with: static_library(
    'server',
    'admin.c', 'budget.c', 'configure.c', 'dispatch.c', 'greeting.c', 'leases.c', 'listener.c', 'mapped.c', 'mirroring.c',
    'opening.c', 'peer.c', 'privacy.c', 'receive.c', 'schedule.c', 'server.c', 'settings.c', 'stats.c', 'subscribers.c', 'usage.c',
    'watchers.c',
    'base/log.c', 'base/quota.c',
    'io/comparison.c', 'io/device.c', 'io/identity.c', 'io/meter.c', 'io/mirror.c', 'io/model_file.c', 'io/workers.c',
    'memory/allowance.c', 'memory/arena.c', 'memory/sealed_memfd.c', 'memory/watch.c',
    'model/catalog_upload.c', 'model/fingerprint.c', 'model/handle.c', 'model/layouts.c', 'model/loading.c',
    'model/model_state.c', 'model/models.c', 'model/pin_matching.c', 'model/pin_set.c', 'model/pins.c',
    'model/profile.c', 'model/state_directory.c', 'model/state_files.c',
    dependencies: server_needs,
  ),
  dependencies: server_needs,
)

executable('expertd', 'main.c', dependencies: server, install: true)

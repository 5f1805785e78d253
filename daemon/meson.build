server_needs = [cache, config, stored, dependency('liburing'), dependency('libsystemd')]
server = declare_dependency(
  link_with: static_library(
    'server',
    'listener.c', 'scheduler.c', 'server.c',
    'base/log.c', 'base/quota.c',
    'core/daemon.c', 'core/mapped.c', 'core/settings.c',
    'io/device.c', 'io/identity.c', 'io/meter.c', 'io/mirror.c', 'io/model_file.c', 'io/workers.c',
    'memory/arena.c', 'memory/monitor.c', 'memory/sealed_memfd.c', 'memory/spare.c',
    'model/catalog_upload.c', 'model/fingerprint.c', 'model/handle.c', 'model/loading.c', 'model/model_state.c',
    'model/models.c', 'model/pin_set.c', 'model/pins.c', 'model/profile.c', 'model/state_directory.c',
    'peer/admission.c', 'peer/commands.c', 'peer/mirroring.c', 'peer/opening.c', 'peer/peer.c', 'peer/requests.c',
    'peer/stats.c', 'peer/subscribers.c', 'peer/turns.c',
    dependencies: server_needs,
  ),
  dependencies: server_needs,
)

executable('expertd', 'main.c', dependencies: server, install: true)

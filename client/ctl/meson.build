commands_need = [cache, client, config, deepseek, stored]
commands = declare_dependency(
  link_with: static_library(
    'commands',
    'checkpoint.c', 'child.c', 'command.c', 'doctor.c', 'heatmap.c', 'installation.c',
    'json.c', 'launch.c', 'linkage.c', 'overview.c', 'plan.c', 'policies.c',
    'profile.c', 'prometheus.c', 'recorder.c', 'remote.c', 'residency.c', 'restore.c',
    'run.c', 'screen.c', 'selection.c', 'service.c', 'simulate.c', 'sizing.c',
    'stats.c', 'table.c', 'target.c', 'top.c', 'trace.c', 'trace_file.c',
    'verbs.c',
    c_args: '-DLIBDIR_FROM_BINDIR="@0@"'.format(libdir_from_bindir),
    dependencies: commands_need,
  ),
  dependencies: commands_need,
)

install_data('completion/expertctl', install_dir: get_option('datadir') / 'bash-completion/completions')
install_data('completion/_expertctl', install_dir: get_option('datadir') / 'zsh/site-functions')

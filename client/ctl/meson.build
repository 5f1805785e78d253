# Each folder includes only those after it: verbs, bench, plan, model, trace, launch, prompts, hub, output, remote.
commands_need = [cache, client, config, flags, kernels, mx_checkpoint, stored, dependency('libcurl', version: '>= 7.81')]
commands = declare_dependency(
  link_with: static_library(
    'commands',
    'bench/llama_server.c', 'bench/prose.c', 'bench/results.c', 'bench/timed_run.c',
    'hub/http.c', 'hub/repository.c',
    'launch/autostart.c', 'launch/child.c', 'launch/front_ends.c', 'launch/installation.c', 'launch/keeper.c',
    'launch/paged_command.c', 'launch/program.c', 'launch/scope.c', 'launch/strays.c', 'launch/witness.c',
    'launch/wrapping.c',
    'model/absent_pins.c', 'model/checkpoint.c', 'model/copying.c', 'model/naming.c', 'model/selection.c',
    'model/storage.c', 'model/target.c',
    'output/heatmap.c', 'output/json.c', 'output/overview.c', 'output/progress.c', 'output/prometheus.c',
    'output/say.c', 'output/screen.c', 'output/table.c', 'output/verdict.c',
    'plan/machine.c', 'plan/misses.c', 'plan/outline.c', 'plan/plan.c', 'plan/report.c',
    'plan/speed.c',
    'prompts/inbox.c', 'prompts/key.c', 'prompts/pacing.c', 'prompts/saver.c', 'prompts/slot_api.c',
    'prompts/store.c',
    'remote/lookup.c', 'remote/remote.c',
    'trace/following.c', 'trace/policies.c', 'trace/recorder.c', 'trace/trace_file.c',
    'verbs/bench.c', 'verbs/doctor.c', 'verbs/mirror.c', 'verbs/plan.c', 'verbs/profile.c', 'verbs/prompts.c',
    'verbs/residency.c', 'verbs/restore.c', 'verbs/run.c', 'verbs/service.c', 'verbs/simulate.c', 'verbs/stats.c', 'verbs/top.c',
    'verbs/trace.c', 'verbs/verbs.c', 'verbs/wrap.c',
    c_args: '-DLIBDIR_FROM_BINDIR="@0@"'.format(libdir_from_bindir),
    dependencies: commands_need,
  ),
  dependencies: commands_need,
)

install_data('completion/expertctl', install_dir: get_option('datadir') / 'bash-completion/completions')
install_data('completion/_expertctl', install_dir: get_option('datadir') / 'zsh/site-functions')

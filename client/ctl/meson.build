# Each folder includes only those below it.
#   verbs    the commands and their options
#   bench    timing a llama-server
#   plan     a model's sizes from its headers, here or on a web server; whether it fits; its predicted speed
#   model    the model that a command names, the choice of its experts, and its copies
#   trace    recording, reading and replaying traces
#   launch   running and wrapping llama.cpp, finding front ends, and starting a daemon
#   prompts  saving and restoring a llama-server's slots
#   output   text, JSON, the statistics and the verdict
#   remote   the connections to the daemon and to a llama-server
commands_need = [cache, client, config, flags, kernels, mx_checkpoint, stored, dependency('libcurl', version: '>= 7.81')]
commands = declare_dependency(
  link_with: static_library(
    'commands',
    'verbs/bench.c', 'verbs/doctor.c', 'verbs/mirror.c', 'verbs/plan.c', 'verbs/profile.c', 'verbs/prompts.c',
    'verbs/residency.c', 'verbs/run.c', 'verbs/service.c', 'verbs/stats.c', 'verbs/top.c', 'verbs/trace.c',
    'verbs/verbs.c', 'verbs/wrap.c',
    'bench/benchmark.c', 'bench/llama_server.c',
    'plan/http.c', 'plan/machine.c', 'plan/model_summary.c', 'plan/plan.c', 'plan/repository.c', 'plan/speed.c',
    'model/checkpoint.c', 'model/mirror_copy.c', 'model/remote_model.c', 'model/selection.c',
    'trace/policies.c', 'trace/recorder.c', 'trace/trace_file.c',
    'launch/autostart.c', 'launch/child.c', 'launch/descendants.c', 'launch/front_ends.c', 'launch/installation.c',
    'launch/paged_command.c', 'launch/program.c', 'launch/supervisor.c',
    'prompts/key.c', 'prompts/pacing.c', 'prompts/saver.c', 'prompts/store.c',
    'output/console.c', 'output/json.c', 'output/screen.c', 'output/statistics.c', 'output/verdict.c',
    'remote/llama_api.c', 'remote/remote.c',
    c_args: '-DLIBDIR_FROM_BINDIR="@0@"'.format(libdir_from_bindir),
    dependencies: commands_need,
  ),
  dependencies: commands_need,
)

install_data('completion/expertctl', install_dir: get_option('datadir') / 'bash-completion/completions')
install_data('completion/_expertctl', install_dir: get_option('datadir') / 'zsh/site-functions')

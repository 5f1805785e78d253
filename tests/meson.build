# pytest runs all of these.
cmocka = dependency('cmocka')

executable('test_base', 'base/test_base.c', dependencies: [base, cmocka])
executable('test_sizes', 'cache/test_sizes.c', dependencies: [cache, cmocka])
executable('test_spare', 'daemon/test_spare.c', dependencies: [server, cmocka])
executable('test_allocator', 'cache/test_allocator.c', dependencies: [cache, cmocka])
executable('test_cache', 'cache/test_cache.c', dependencies: [cache, cmocka])
executable('test_cache_random', 'cache/test_cache_random.c', dependencies: [cache, cmocka])
executable('test_queues', 'cache/test_queues.c', dependencies: [server, cmocka])
executable('test_router', 'llama/test_router.c', '../client/llama/prefetch/router.c', dependencies: [base, cmocka, scores])
executable('test_pool', 'base/test_pool.c', dependencies: [base, cmocka])
executable('test_rounds', 'llama/test_rounds.c', '../client/llama/compute/rounds.c', dependencies: [base, cmocka])
executable('test_thread_count', 'llama/test_thread_count.c', '../client/llama/compute/thread_count.c', dependencies: [base, cmocka])
executable('test_pacing', 'ctl/test_pacing.c', dependencies: [commands, cmocka])
executable('test_staging', 'llama/test_staging.c', '../client/llama/upload/staging.c', dependencies: [base, cmocka])
executable('neighbour', 'hosts/neighbour.c', dependencies: base, override_options: ['b_sanitize=none'])
executable('launcher', 'hosts/launcher.c', override_options: ['b_sanitize=none'])
executable('batch_cost', 'hosts/batch_cost.c', dependencies: commands)
executable('miss_cost', '../bench/cache/miss_cost.c', dependencies: cache)

executable(
  'verifier',
  'hosts/verifier.c',
  include_directories: '../client/lib/include',
  dependencies: base,
  link_with: libexpertd,
)

mx = declare_dependency(include_directories: '../client/lib/include', link_with: [libexpertd, libexpertd_mx])
executable('test_mx', 'mx/test_mx.c', dependencies: [base, cmocka, mx])
executable('test_catalog', 'lib/test_catalog.c', dependencies: [base, cmocka, mx])
executable('mixer', 'hosts/mixer.c', dependencies: [base, mx])

# Only clang can link it, and only an instrumented build asks for it.
executable(
  'fuzz',
  'hosts/fuzz.c', '../client/llama/elf_symbols.c',
  dependencies: [commands, server],
  link_args: '-fsanitize=fuzzer',
  build_by_default: false,
)

shared_module(
  'faults',
  'hosts/faults.c',
  include_directories: top,
  dependencies: dependency('liburing').partial_dependency(compile_args: true),
  override_options: ['b_sanitize=none'],
)

shared_module('signal_in_lock', 'hosts/signal_in_lock.c', override_options: ['b_sanitize=none'])
shared_module('fake_gpu', 'hosts/fake_gpu.c', include_directories: top, override_options: ['b_sanitize=none'])

# Programs that link the unpacked llama.cpp run on its loader and libraries, as its own programs do.
llama_root = get_option('llama_root')
if llama_root != '' and fs.exists(llama_root / 'usr/include/llama.h')
  llama_libraries = llama_root / 'usr/lib' / run_command(cc.cmd_array(), '-print-multiarch', check: true).stdout().strip()
  loader = run_command('find', llama_libraries, '-name', 'ld-linux*', check: true).stdout().strip()
  llama = declare_dependency(
    compile_args: ['-idirafter', llama_root / 'usr/include'],
    link_args: [
      '-Wl,--allow-shlib-undefined,--disable-new-dtags,--no-as-needed',
      '-Wl,-rpath,' + llama_libraries, '-Wl,--dynamic-linker,' + loader,
      llama_libraries / 'libllama.so', llama_libraries / 'libggml.so', llama_libraries / 'libggml-base.so', '-lm',
    ],
  )
  executable('host', 'hosts/host.c', dependencies: [llama, threads], override_options: ['b_sanitize=none'])
  executable(
    'uploader',
    'hosts/uploader.c',
    dependencies: [llama, dependency('libxxhash')],
    override_options: ['b_sanitize=none'],
  )
  shared_module(
    'fake_ggml',
    'hosts/fake_ggml.c',
    include_directories: top,
    dependencies: llama.partial_dependency(compile_args: true),
    override_options: ['b_sanitize=none'],
  )
  live_ggml = declare_dependency(sources: 'kernels/live_ggml.c', dependencies: [kernels, llama])
  executable('test_kernels', 'kernels/test_kernels.c', dependencies: [cmocka, live_ggml])
  executable('test_attention', 'kernels/test_attention.c', dependencies: [cmocka, live_ggml])
  executable(
    'test_expert_sums',
    'llama/test_expert_sums.c', '../client/llama/compute/expert_sums.c', '../client/llama/compute/runner.c',
    dependencies: [cmocka, live_ggml],
  )
  executable('attention_speed', '../bench/kernels/attention_speed.c', dependencies: live_ggml)
  executable('kernel_speed', '../bench/kernels/kernel_speed.c', '../client/llama/compute/rounds.c', dependencies: live_ggml)
  executable('test_abi', 'llama/test_abi.c', dependencies: [base, cmocka, llama])
endif

llama_sources = files(
  'elf_symbols.c', 'ggml.c', 'notice.c', 'saver.c', 'symbols.c',
  'attach/devices.c', 'attach/discovery.c', 'attach/gpus.c', 'attach/graph.c',
  'compute/attention.c', 'compute/dense_matmul.c', 'compute/expert_matmul.c', 'compute/expert_sums.c',
  'compute/kernel.c', 'compute/rounds.c', 'compute/routing.c', 'compute/runner.c', 'compute/session.c',
  'compute/thread_count.c', 'compute/threads.c',
  'hooks/exec.c', 'hooks/files.c', 'hooks/llama.c', 'hooks/main.c', 'hooks/memory.c',
  'model/dense.c', 'model/loading.c', 'model/registry.c', 'model/token.c',
  'prefetch/lookahead.c', 'prefetch/router.c',
  'upload/staging.c', 'upload/uploads.c',
)

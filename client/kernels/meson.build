kernel_flags = {}
if 'avx2' in isa_flags
  avx2 = isa_flags['avx2']
  avx512 = isa_flags['avx512'] + ['-mavx512dq', '-mavx512vl', '-mavx512vnni']
  kernel_flags = {
    'attention/avx2': avx2,
    'attention/avx512': avx512,
    'matmul/avx2': avx2,
    'matmul/avx512': avx512,
    'matmul/quantise': avx2,
    'matmul/weighted_sum': avx2,
  }
endif

# The loops fuse only what they say, and are of no use unoptimised. Under a sanitizer they would take minutes to
# compile, so their tests use guard pages instead.
kernel_loops = []
foreach name, arguments : kernel_flags
  kernel_loops += static_library(
    name.underscorify(),
    name + '.c',
    c_args: arguments + ['-ffp-contract=off', '-fno-strict-aliasing', '-g1', '-fno-sanitize=all'],
    include_directories: top,
    override_options: ['optimization=2'],
    gnu_symbol_visibility: 'hidden',
  )
endforeach

kernels = declare_dependency(
  link_with: static_library(
    'kernels',
    'kernels.c', 'trial.c', 'attention/attention.c', 'attention/trial.c',
    dependencies: [base, libm],
    link_with: kernel_loops,
    gnu_symbol_visibility: 'hidden',
  ),
  dependencies: [base, libm],
)

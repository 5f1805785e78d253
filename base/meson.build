base = declare_dependency(
  link_with: static_library(
    'base',
    'array.c', 'error.c', 'file.c', 'isa.c', 'kernel_files.c', 'memory.c', 'nodes.c', 'options.c', 'pool.c',
    'processors.c', 'readers.c', 'replacement.c', 'size.c', 'system.c', 'text.c',
    include_directories: top,
    gnu_symbol_visibility: 'hidden',
  ),
  include_directories: top,
  dependencies: [threads, libm],
)

# What the loops for each instruction set in isa.h are compiled with.
isa_flags = {}
if host_machine.cpu_family() == 'x86_64'
  isa_flags += {'avx2': ['-mavx2', '-mfma', '-mf16c']}
  isa_flags += {'avx512': isa_flags['avx2'] + ['-mavx512f', '-mavx512bw']}
endif

inih = dependency('inih')
config = declare_dependency(
  link_with: static_library(
    'config',
    'config.c',
    c_args: '-DHAVE_INI_MAX_LINE=@0@'.format(cc.has_header_symbol('ini.h', 'ini_max_line', dependencies: inih).to_int()),
    dependencies: [base, inih],
  ),
  dependencies: [base, inih],
)

base = declare_dependency(
  link_with: static_library(
    'base',
    'array.c', 'error.c', 'memory.c', 'options.c', 'size.c', 'system.c', 'text.c',
    include_directories: top,
    gnu_symbol_visibility: 'hidden',
  ),
  include_directories: top,
  dependencies: [threads, libm],
)

project(
  'expertd',
  'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>= 0.61.0',
  default_options: ['c_std=c17', 'buildtype=debugoptimized', 'warning_level=2'],
)

fs = import('fs')
cc = meson.get_compiler('c')
confdir = get_option('prefix') / get_option('sysconfdir') / 'expertd'
add_project_arguments(
  '-D_GNU_SOURCE',
  '-DEXPERTD_VERSION="@0@"'.format(meson.project_version()),
  '-DEXPERTD_CONFDIR="@0@"'.format(confdir),
  cc.get_supported_arguments(
    '-Wformat=2', '-Wmissing-prototypes', '-Wshadow', '-Wstrict-prototypes', '-Wundef', '-Wvla',
    '-Wno-missing-field-initializers', '-Wno-unused-parameter', '-Wno-format-nonliteral',
  ),
  language: 'c',
)

top = include_directories('.')
threads = dependency('threads')
libm = cc.find_library('m')
# A portable library hides these inside itself, so that they never meet the host program's own.
protobuf = dependency('libprotobuf-c', static: get_option('portable'))
json_c = dependency('json-c', static: get_option('portable'))

subdir('base')
subdir('proto')
subdir('cache')
subdir('daemon')
subdir('client')
subdir('examples')
subdir('python')
subdir('systemd')
subdir('docs')
if get_option('tests')
  subdir('tests')
endif

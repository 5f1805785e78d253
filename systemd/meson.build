user_unit_dir = 'lib/systemd/user'
units = {
  'bindir': get_option('prefix') / get_option('bindir'),
  'confdir': confdir,
  'datadir': get_option('prefix') / get_option('datadir'),
  'hardening': fs.read('hardening.conf').strip(),
}

foreach unit : ['expertd.service.in', 'expertd-restore.service.in']
  configure_file(input: unit, output: '@BASENAME@', configuration: units, install_dir: get_option('unit_dir'))
endforeach
configure_file(
  input: 'ollama.conf.in',
  output: 'expertd.conf',
  configuration: units,
  install_dir: get_option('datadir') / 'expertd/ollama.service.d',
)
install_data('expertd.socket', install_dir: get_option('unit_dir'))
install_data('sysusers.conf', rename: 'expertd.conf', install_dir: 'lib/sysusers.d')
meson.add_install_script('install-config', confdir, files('expertd.conf', 'models.conf'))

subdir('user')

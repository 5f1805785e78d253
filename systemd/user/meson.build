configure_file(input: 'expertd.service.in', output: '@BASENAME@', configuration: units, install_dir: user_unit_dir)
install_data('expertd.socket', install_dir: user_unit_dir)

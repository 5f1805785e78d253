executable('checksum', 'checksum.c', include_directories: '../client/lib/include', link_with: libexpertd)
install_data('checksum.c', install_dir: get_option('datadir') / 'doc/expertd/examples')

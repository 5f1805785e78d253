foreach name : ['checksum', 'engine']
  executable(name, name + '.c', include_directories: '../client/lib/include', link_with: libexpertd)
endforeach
install_data('checksum.c', 'engine.c', 'transformers_moe.py', install_dir: get_option('datadir') / 'doc/expertd/examples')

scdoc = find_program('scdoc', required: false)
pages = [
  'expertctl.1', 'expertd-mlp.1', 'libexpertd.3', 'expertd-mx.3', 'expertd-files.5', 'expertd-llama.7', 'expertd.8',
]
foreach page : scdoc.found() ? pages : []
  custom_target(
    input: 'man' / page + '.scd',
    output: page,
    command: scdoc,
    feed: true,
    capture: true,
    install: true,
    install_dir: get_option('mandir') / 'man' + page.split('.')[1],
  )
endforeach

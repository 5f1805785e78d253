scdoc = find_program('scdoc', required: false)
foreach page : scdoc.found() ? ['expertctl.1', 'expertd.8', 'expertd-mlp.1'] : []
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

# pip installs the package from here, into whichever environment has the user's PyTorch.
folder = get_option('datadir') / 'expertd/python'
install_data('pyproject.toml', install_dir: folder)
install_data(
  'expertd/__init__.py', 'expertd/_library.py', 'expertd/checkpoint.py', 'expertd/convert.py', 'expertd/py.typed',
  install_dir: folder / 'expertd',
)

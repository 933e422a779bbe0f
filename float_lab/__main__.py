"""`python -m float_lab` is the `float-lab` command."""

from .tools.cli import main

main()

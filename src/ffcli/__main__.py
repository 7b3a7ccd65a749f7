"""`python -m ffcli`."""

from ffcli.cli.app import main

main()

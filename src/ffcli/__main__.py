"""Where the program starts, as `ffcli` and as `python -m ffcli`."""

import sys


def main() -> None:
    try:
        from ffcli.cli import app  # here, since people press Ctrl-C during start-up too

        app.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

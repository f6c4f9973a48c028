import sys

from silent_exit.cli.main import main

if __name__ == "__main__":
    sys.exit(main())

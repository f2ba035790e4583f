"""``python -m equifuse`` is the ``equifuse`` command."""

from equifuse.cli import main

if __name__ == "__main__":
    main()

"""The ``kfac-gru`` command."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from kfac_gru.compare import _cli


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    parser = ArgumentParser(prog="kfac-gru", description="K-FAC for PyTorch's recurrent layers.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "measure the steps and seconds that optimizers need to reach tuned AdamW's best loss"
    _cli.add_arguments(commands.add_parser("compare", help=summary, description=summary))
    return _cli.run(parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())

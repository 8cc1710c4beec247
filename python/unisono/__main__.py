"""`python -m unisono status`, for machines that lack the `unisono` command."""

import argparse

from unisono import status

parser = argparse.ArgumentParser("python -m unisono")
parser.add_argument("command", choices=["status"], help="show what this machine's ranks are doing")
parser.add_argument("job", nargs="?", help="the name of the one job to show")
print(status(parser.parse_args().job) or "No rank of yours runs on this machine.\n", end="")

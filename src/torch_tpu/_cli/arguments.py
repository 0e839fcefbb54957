"""Reads the command line as people type it."""

import argparse
import re


def positive(text: str) -> int:
    # Commas may group thousands, but "1,8" is a list.
    digits = re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", text.strip())
    if not digits.isdecimal() or int(digits) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, but got {text!r}")
    return int(digits)

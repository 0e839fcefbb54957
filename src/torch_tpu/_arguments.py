"""Reads the command line as people type it."""

import argparse


def positive(text: str) -> int:
    digits = text.strip().replace(",", "").replace("_", "")
    if not digits.isdecimal() or int(digits) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, but got {text!r}")
    return int(digits)

"""Runs the programs of a range of seeds, and prints each failure once it is shrunk."""

import argparse
import collections
import concurrent.futures
import multiprocessing
import sys

from . import check

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    counts = collections.Counter()
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(options.jobs, context) as pool:
        seeds = range(options.first, options.first + options.count)
        for done, outcome in enumerate(pool.map(check, seeds, chunksize=25), 1):
            counts.update(outcome)
            if done % 500 == 0 or done == options.count:
                print(dict(counts), file=sys.stderr)
    sys.exit(counts["failed"] > 0)

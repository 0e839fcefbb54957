"""Runs the quantised layers of other libraries as packed products. It has no format of its own."""

"""Help for other libraries: one module for each, applied when that library is imported."""

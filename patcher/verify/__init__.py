"""Whether a result differs: test sets, comparison and valid sizes."""

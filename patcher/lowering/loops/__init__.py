"""The pass that finds an unrolled linear recurrence, and replaces it with a scan."""

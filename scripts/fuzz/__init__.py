"""Random tensor programs, converted and judged on inputs that the export never saw."""

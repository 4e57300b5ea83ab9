"""What defines an operator for `check` and `bench`: cases, values, answers and mistakes."""

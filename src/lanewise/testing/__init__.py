"""Judge any implementation of an operator, from a test."""

from lanewise.testing.described.operator import Operator
from lanewise.testing.problems.grading import check_problem
from lanewise.testing.session import assert_conforms

__all__ = ["Operator", "assert_conforms", "check_problem"]

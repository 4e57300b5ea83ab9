"""Grading an answer to a PyTorch problem. Only `grading` and `options` load without PyTorch."""

"""Grading an answer to a PyTorch problem.

`problem` loads the files, and `reference` runs the problem's model at one set of sizes. `bound`
derives its tolerance from `rules` and `formulas`. `cases` makes that a definition for `check`, with
inputs from `values` and causes from `mistakes`, and `answer` is what the sandbox runs. `grading`
and `folder` give the verdicts, and import PyTorch only when they are used.
"""

"""A small compiler that parses Inductor's Triton kernels, fuses them and writes faster ones.

Each layer imports only those above it in this list:

- `ir` holds stores of values over loop axes, with no blocks or masks.
- `parse_triton` turns one of Inductor's kernels into the IR.
- `passes` fuses kernels and changes what is computed where.
- `tidy` makes kernels fit to be read: short, captioned, and with their sizes as constants.
- `emit` writes Triton and builds launch plans.
- `schedules` and `library` hold the rules, for Inductor's kernels and for library calls.

A stored candidate is found by a hash of its text, so a change to that text voids stored trials.
"""

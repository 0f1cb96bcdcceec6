targets:
  - command: python bench.py

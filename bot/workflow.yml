name: kernelopt

on:
  pull_request:
    types: [opened, reopened, synchronize, ready_for_review, closed]
  # For /kernelopt. It runs nothing until the API says that the comment's author may push.
  issue_comment: # zizmor: ignore[dangerous-triggers]
    types: [created]
  # This passes at once. Without it, a merge queue that requires the job would wait for ever.
  merge_group:
  workflow_dispatch:
    inputs:
      pull-request:
        description: A pull request's number, or nothing to check the default branch

permissions: {}

jobs:
  kernelopt:
    name: ${{ matrix.gpu == 'gpu' && 'kernelopt' || format('kernelopt ({0})', matrix.gpu) }}
    # A skipped job counts as passed, so only comments are skipped. No fork's code runs unasked.
    if: >-
      github.event_name != 'issue_comment'
      || (github.event.issue.pull_request && startsWith(github.event.comment.body, '/kernelopt'))
    strategy:
      fail-fast: false
      matrix:
        gpu: [gpu] # a runner's label for each kind of GPU
    runs-on: [self-hosted, "${{ matrix.gpu }}"]
    timeout-minutes: 120
    permissions:
      contents: write # to push the follow-up's branch
      pull-requests: write # to open it, and to comment
      issues: write # to react to a command
      checks: write # to report on the measured commit
    # A push cancels the run before it. A comment, which anyone can write, cancels nothing.
    concurrency:
      group: kernelopt-${{ matrix.gpu }}-${{ github.event.pull_request.number || github.run_id }}
      cancel-in-progress: true
    steps:
      # The repository that you got kernelopt from, and a commit of it.
      - uses: OWNER/kernelopt@COMMIT
        with:
          gpu: ${{ matrix.gpu }}
          # python: /path/to/venv/bin/python  # has torch, triton and your model's packages
          # data: data=/srv/datasets/mine  # read-only, at data/ in the checkout
        # env:
        #   OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}  # only if the config sets `llm`

name: kernelopt

on:
  pull_request:
    types: [opened, reopened, synchronize, ready_for_review, closed]
  # For /kernelopt. It runs nothing until the API says that the comment's author may push.
  issue_comment: # zizmor: ignore[dangerous-triggers]
    types: [created]
  # Checks the default branch's replacements, and offers to refresh those that are stale.
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:
    inputs:
      pull-request:
        description: A pull request's number, or nothing to check the default branch

permissions: {}

jobs:
  kernelopt:
    name: kernelopt
    # This only spares the runner. kernelopt checks forks and permissions itself.
    if: >-
      github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
      || github.event.pull_request.head.repo.full_name == github.repository
      || (github.event.issue.pull_request && startsWith(github.event.comment.body, '/kernelopt'))
    runs-on: [self-hosted, gpu]
    timeout-minutes: 120
    permissions:
      contents: write # to push the follow-up's branch
      pull-requests: write # to open it, and to comment
      issues: write # to react to a command
      checks: write # to report on the measured commit
    # A push cancels the run before it. A comment, which anyone can write, cancels nothing.
    concurrency:
      group: kernelopt-${{ github.event.pull_request.number || github.run_id }}
      cancel-in-progress: true
    steps:
      # The repository that you got kernelopt from, and a commit of it.
      - uses: OWNER/kernelopt@COMMIT
        # with:
        #   python: /path/to/venv/bin/python  # has torch, triton and your model's packages
        # env:
        #   OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}  # only if the config sets `llm`

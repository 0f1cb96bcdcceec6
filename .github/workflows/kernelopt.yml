# Runs this checkout's own Action on pull requests that change an example.
name: kernelopt

on:
  pull_request:
    types: [opened, reopened, synchronize, ready_for_review, closed]
    paths: ["examples/**"]
  # For /kernelopt. It runs nothing until the API says that the comment's author may push.
  issue_comment: # zizmor: ignore[dangerous-triggers]
    types: [created]
  workflow_dispatch:
    inputs:
      pull-request:
        description: The pull request's number
        required: true

permissions: {}

jobs:
  examples:
    name: examples
    if: >-
      github.event_name == 'workflow_dispatch'
      || github.event.pull_request.head.repo.full_name == github.repository
      || (github.event.issue.pull_request && startsWith(github.event.comment.body, '/kernelopt'))
    runs-on: [self-hosted, gpu]
    timeout-minutes: 120
    permissions:
      contents: write # to push the follow-up's branch
      pull-requests: write # to open it, and to comment
      issues: write # to react to a command
      checks: write # to report on the measured commit
    concurrency:
      group: kernelopt-${{ github.event.pull_request.number || github.run_id }}
      cancel-in-progress: true
    steps:
      # For a comment this is the default branch, so a fork never supplies the Action.
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: ./ # zizmor: ignore[self-repository] actionlint does not know the $/ form

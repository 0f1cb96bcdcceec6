# Checks the default branch's replacements, and offers to refresh those that are stale. It has its
# own file because GitHub disables a public repository's scheduled workflow after 60 idle days.
name: kernelopt weekly

on:
  schedule:
    - cron: "17 3 * * 1"

permissions: {}

jobs:
  kernelopt:
    name: kernelopt weekly
    strategy:
      fail-fast: false
      matrix:
        gpu: [gpu] # as in kernelopt.yml
    runs-on: [self-hosted, "${{ matrix.gpu }}"]
    timeout-minutes: 120
    permissions:
      contents: write # to push the refresh's branch
      pull-requests: write # to open it, and to close follow-ups that have lost their source
      checks: write # to end the checks of runs that died
    concurrency:
      group: kernelopt-weekly-${{ matrix.gpu }}
    steps:
      - uses: OWNER/kernelopt@COMMIT
        with:
          gpu: ${{ matrix.gpu }}
          # python: /path/to/venv/bin/python  # has torch, triton and your model's packages
          # data: data=/srv/datasets/mine  # read-only, at data/ in the checkout
        # env:
        #   OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}  # only if the config sets `llm`

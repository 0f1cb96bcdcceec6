name: kernelopt
description: Finds faster GPU kernels for a pull request, and offers the verified ones in a follow-up

inputs:
  python:
    description: >-
      The interpreter that has torch, triton and your model's packages. Without one, the Action
      installs torch itself.
    default: ""
  token:
    description: Needs to write contents, pull requests and checks.
    default: ${{ github.token }}

outputs:
  outcome:
    description: >-
      improved, failed, unmeasured, paused, kept or skipped; none if there was no run. For a check
      of the default branch: current, stale or undecided.
    value: ${{ steps.kernelopt.outputs.outcome }}
  follow-up:
    description: The follow-up pull request's URL, if this run opened or updated one
    value: ${{ steps.kernelopt.outputs.follow-up }}
  run-directory:
    description: The run's folder on the runner, if there was a run
    value: ${{ steps.kernelopt.outputs.run-directory }}

# A container action cannot be given the GPU.
runs:
  using: composite
  steps:
    - name: Optimize
      id: kernelopt
      shell: bash
      env:
        GITHUB_TOKEN: ${{ inputs.token }}
        KERNELOPT_PYTHON: ${{ inputs.python }}
      # With exec, the signal that cancels a job reaches kernelopt.
      run: exec python3 -I "$GITHUB_ACTION_PATH/scripts/action.py"

    - name: Keep the run directory
      if: ${{ !cancelled() && steps.kernelopt.outputs.run-directory != '' }}
      # GitHub Enterprise Server does not have this version of the artifact service.
      continue-on-error: true
      uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
      with:
        name: kernelopt-run
        path: ${{ steps.kernelopt.outputs.run-directory }}
        include-hidden-files: true
        overwrite: true

branding:
  icon: zap
  color: green

name: kernelopt
description: Finds faster GPU kernels for a pull request, and offers the verified ones in a follow-up

inputs:
  python:
    description: >-
      The interpreter that has torch, triton and your model's packages. Without one, the Action
      installs torch itself.
    default: ""
  sandbox:
    description: >-
      What confines the models' code: auto, bubblewrap, landlock or none. With auto, a run is
      refused if no sandbox works. With none, that code can read all that the runner can.
    default: auto
  data:
    description: >-
      Folders on the runner that the models' code may read, one on each line. With PLACE=DIR, the
      folder also appears at PLACE in the checkout. A fork never sees them.
    default: ""
  gpu:
    description: >-
      A name for this job's kind of GPU. Each name gets its own comment, check, follow-up and
      artifact.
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
  artifact:
    description: The name under which that folder is uploaded
    value: ${{ steps.kernelopt.outputs.artifact }}

# A container action cannot be given the GPU.
runs:
  using: composite
  steps:
    - name: Optimize
      id: kernelopt
      shell: bash
      env:
        # A fork's job gets no secrets, and only has to read.
        GITHUB_TOKEN: ${{ inputs.token || github.token }}
        KERNELOPT_PYTHON: ${{ inputs.python }}
        KERNELOPT_SANDBOX: ${{ inputs.sandbox }}
        KERNELOPT_DATA: ${{ inputs.data }}
        KERNELOPT_GPU: ${{ inputs.gpu }}
        KERNELOPT_JOB_INDEX: ${{ strategy.job-index }}
      # With exec, the signal that cancels a job reaches kernelopt.
      run: exec python3 -I "$GITHUB_ACTION_PATH/scripts/action.py"

    # scripts/upload/action.yml says why this takes three steps.
    - name: Prepare the upload
      if: ${{ always() && steps.kernelopt.outputs.run-directory != '' }}
      continue-on-error: true
      shell: bash
      run: |
        rm -rf .kernelopt-upload
        cp -R "$GITHUB_ACTION_PATH/scripts/upload" .kernelopt-upload

    - name: Keep the run directory
      if: ${{ always() && steps.kernelopt.outputs.run-directory != '' }}
      continue-on-error: true
      uses: ./.kernelopt-upload # zizmor: ignore[self-repository] $/ is fetched before the job starts
      with:
        name: ${{ steps.kernelopt.outputs.artifact }}
        path: ${{ steps.kernelopt.outputs.run-directory }}

    - name: Clear up after the upload
      if: ${{ always() && steps.kernelopt.outputs.run-directory != '' }}
      shell: bash
      run: rm -rf .kernelopt-upload

branding:
  icon: zap
  color: green

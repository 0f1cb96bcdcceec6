# A runner fetches every action that action.yml names before the job starts, and fails the job if
# it cannot, as on Enterprise Server. What a local action names is fetched only when its step runs.
name: Upload kernelopt's run directory
description: A part of the kernelopt Action, which copies it into the workspace for one step

inputs:
  name:
    description: The artifact's name
    required: true
  path:
    description: The run directory
    required: true

runs:
  using: composite
  steps:
    - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
      with:
        name: ${{ inputs.name }}
        path: ${{ inputs.path }}
        include-hidden-files: true
        overwrite: true

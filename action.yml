name: rnnrewrite check
description: Fails if a TensorFlow or Keras model would not run on a target, and annotates each finding.
inputs:
  models:
    description: Models, or folders to search, one on each line.
    default: .
  targets:
    description: The runtimes to check for, separated by spaces. By default, those of [tool.rnnrewrite].
    default: ""
  fail-on:
    description: any, or unfixable. By default, as [tool.rnnrewrite] says.
    default: ""
runs:
  using: composite
  steps:
    - name: Install rnnrewrite
      shell: bash
      run: |
        python3 -m venv "$RUNNER_TEMP/rnnrewrite"
        "$RUNNER_TEMP/rnnrewrite/bin/pip" install --quiet "$GITHUB_ACTION_PATH"
    - name: Check the models
      shell: bash
      # The inputs arrive as variables, so that none is ever read as shell code.
      env:
        MODELS: ${{ inputs.models }}
        TARGETS: ${{ inputs.targets }}
        FAIL_ON: ${{ inputs.fail-on }}
      run: |
        arguments=(--format github)
        read -r -a targets <<< "$TARGETS"
        for target in "${targets[@]}"; do arguments+=("--target=$target"); done
        if [ -n "$FAIL_ON" ]; then arguments+=("--fail-on=$FAIL_ON"); fi
        arguments+=(--)
        while IFS= read -r model; do
          if [ -n "$model" ]; then arguments+=("$model"); fi
        done <<< "$MODELS"
        "$RUNNER_TEMP/rnnrewrite/bin/rnnrewrite" check "${arguments[@]}"

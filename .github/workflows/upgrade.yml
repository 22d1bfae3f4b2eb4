name: Try the newest releases

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  upgrade:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - name: Ask the package index for a release other than the pin
        id: newest
        run: |
          version=$(pip index versions lightning | sed -n '1s/.*(\(.*\))/\1/p')
          test -n "$version"
          grep -qF "lightning==$version " requirements/upstream.txt || echo "version=$version" >> "$GITHUB_OUTPUT"
      - name: Upgrade
        if: steps.newest.outputs.version
        env:
          VERSION: ${{ steps.newest.outputs.version }}
        run: |
          make upgrade
          git add --all
          git diff --cached > "$RUNNER_TEMP/upgrade.diff"
      - uses: actions/upload-artifact@v7
        if: steps.newest.outputs.version
        with:
          name: upgrade-${{ steps.newest.outputs.version }}
          path: ${{ runner.temp }}/upgrade.diff
          if-no-files-found: error
      # after the upload, because the diff matters most when the tests fail
      - name: Test
        if: steps.newest.outputs.version
        run: .ci/run

  dependencies:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - name: Install the newest torch, DeepSpeed, torchmetrics and torchdata
        run: |
          deepspeed=$(pip index versions deepspeed | sed -n '1s/.*(\(.*\))/\1/p')
          test -n "$deepspeed"
          make .venv/.installed TORCH="torch torchmetrics torchdata" DEEPSPEED="$deepspeed"
          .venv/bin/pip freeze | grep -E '^(torch|deepspeed|torchmetrics|torchdata)==' >> "$GITHUB_STEP_SUMMARY"
      - name: Test
        run: make test SLOW=1

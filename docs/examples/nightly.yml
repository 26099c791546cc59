# Save as .github/workflows/nightly.yml in the repository that holds your nightly.yaml,
# beside a requirements.txt that pins qconvert. Servers load $RELEASES/current/JOB.
name: nightly
on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
permissions:
  contents: read
concurrency:
  group: qconvert-nightly  # no other workflow may use it, or it would cancel a waiting night
  cancel-in-progress: false

jobs:
  gate:
    if: github.ref == 'refs/heads/main'  # a run by hand from another branch must not promote
    runs-on: [self-hosted, linux]  # with a disk that lasts
    timeout-minutes: 1200
    env:
      HF_TOKEN: ${{ secrets.HF_TOKEN }}
      TRAINING: /srv/training  # the Trainer's output_dir
      RUNS: /srv/qconvert/nightly
      RELEASES: /srv/qconvert/releases  # remove old ones when no server reads them
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - name: Quantize the newest save, and compare it with the one that is served
        run: |
          # A Trainer writes this file after the weights, so a save that has just begun is passed over.
          newest=$(printf '%s\n' "$TRAINING"/checkpoint-*/trainer_state.json | sort -V | tail -n 1)
          options=(-o "$RUNS" --set "model=$(dirname "$newest")")
          if [[ -f $RELEASES/current/summary.json ]]; then
            options+=(--baseline "$RELEASES/current/summary.json")
          fi
          qconvert run nightly.yaml "${options[@]}" --html report.html
      - name: Promote  # only after a pass, since a step that fails ends the job
        run: |
          release="$RELEASES/$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT"
          mkdir -p "$release"
          jq -r '.jobs[].output' "$RUNS/summary.json" | xargs -d '\n' cp -a --reflink=auto -t "$release"
          cp -a "$RUNS/summary.json" "$release"
          # One rename moves the checkpoints and the baseline together.
          ln -sfn "$release" "$RELEASES/next"
          mv -T "$RELEASES/next" "$RELEASES/current"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: qconvert-report
          path: report.html

# Save as .github/workflows/quantize.yml in the repository that holds your recipes/ folder,
# beside a requirements.txt that pins qconvert.
name: quantize
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
# A new run cancels the waiting one of its group, so each pull request has its own. A waiting run
# of main gives way only to a later commit of main, which builds all that it would have built.
concurrency:
  group: quantize-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  quantize:
    runs-on: [self-hosted, linux]  # with a disk that lasts; never for pull requests from strangers
    timeout-minutes: 1440
    env:
      HF_TOKEN: ${{ secrets.HF_TOKEN }}
      # Outside the checkout, so that finished jobs are kept. Only main writes to main's folder.
      RUNS: /srv/qconvert/${{ github.event_name == 'push' && 'runs' || format('pulls/{0}', github.event.number) }}
      BASELINE: /srv/qconvert/main.json
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - name: Build and verify what has changed
        run: |
          options=(-o "$RUNS")
          # Main is the next baseline, so a loss that was merged on purpose is accepted there.
          if [[ $GITHUB_EVENT_NAME == pull_request && -f $BASELINE ]]; then
            options+=(--baseline "$BASELINE")
          fi
          qconvert run recipes/ "${options[@]}" --html report.html
      - name: Keep main's results as the baseline
        if: github.event_name == 'push'
        # By a rename, since a pull request may be reading it.
        run: |
          cp "$RUNS/summary.json" "$BASELINE.new"
          mv "$BASELINE.new" "$BASELINE"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: qconvert-report
          path: report.html

#!/bin/sh
# Makes the pictures beside this script that the README and docs/pictures.md show: sh docs/images/pictures.sh
set -eu
cd "$(dirname "$0")"
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

ffcli export-svg ../../examples/qwen3 --depth 1 -o qwen3.svg
ffcli export-svg llama --depth 1 -o llama.svg
ffcli export-svg gpt2 --depth 1 --title "" --no-legend --direction right -o gpt2-right.svg
ffcli export-svg inception_v3 --focus inception_a.0 --sp-decomposition --color-by macs -o inception-sp.svg

ffcli parallelize llama --dim batch=64 --dim seq=4096 --machine h100:8 --pin tensor=4 --pin pipeline=1 -o "$scratch/plan.json"
ffcli export-svg "$scratch/plan.json" --focus layers.1 --depth 0 -o llama-plan.svg

ffcli export-html "$scratch/plan.json" -o "$scratch/page.html"
python - "$scratch/page.html" <<'PYTHON'
import shutil, sys
from playwright.sync_api import sync_playwright

with sync_playwright() as driver:
    page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(viewport={"width": 1400, "height": 860})
    page.goto(f"file://{sys.argv[1]}#colour=time&node=layers.1.mlp.up_proj")
    page.screenshot(path="page.png")
PYTHON

#!/bin/sh
# From a model in Python to a picture: sh examples/picture.sh [mixer.svg]
set -eu
python "$(dirname "$0")/mixer.py" |
    ffcli infer-shapes - --dim batch=32 |
    ffcli export-svg - -o "${1:-mixer.svg}"

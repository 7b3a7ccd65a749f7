#!/bin/sh
# Makes the pictures beside this script that the README and docs/pictures.md show: sh docs/images/pictures.sh
set -eu
cd "$(dirname "$0")"
ffcli export-svg llama --depth 1 -o llama.svg
ffcli export-svg inception_v3 --focus inception_a.0 --sp-decomposition --color-by macs -o inception-sp.svg
ffcli parallelize llama --dim batch=64 --dim seq=4096 --machine h100:8 --pin tensor=4 --pin pipeline=1 |
    ffcli export-svg - --focus layers.1 --depth 0 -o llama-plan.svg

"""Run the benchmarks and print a Markdown table: `python -m benchmarks [NAME...]`.

A benchmark is a module `bench_NAME` with a function `rows(folder)`, which gets a scratch folder.
"""

import sys
import tempfile
from importlib import import_module
from pathlib import Path


def main(names: list[str]) -> int:
    found = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
    print("| measured | first | second | ratio | target | met |\n|---|--:|--:|--:|---|---|")
    missed = False
    for name in names or found:
        with tempfile.TemporaryDirectory() as folder:
            for row in import_module(f"benchmarks.bench_{name}").rows(Path(folder)):
                target = f"at most {row.at_most:g}" if row.at_most else f"at least {row.at_least:g}"
                figures = f"{row.ours:.4g} {row.unit} | {row.peer:.4g} {row.unit} | {row.ratio:.3g}"
                print(f"| {row.what} | {figures} | {target} | {'yes' if row.holds else 'no'} |", flush=True)
                missed |= not row.holds
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

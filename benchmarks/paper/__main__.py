"""python -m benchmarks.paper DATA_FOLDER. Run it again to go on after an interruption."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.paper import report
from benchmarks.paper.experiments import Study, experiments

_QUICK_ROWS, _QUICK_SCORED_ROWS = 60_000, 100


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.paper", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="holds mnist/, frey_rawface.mat and perhaps paper_curves.csv")
    add("--out", type=Path, default=Path("build/paper"), help="for checkpoints and results")
    add("--rows", type=float, default=1e7, help="training rows seen by each run (1e7)")
    add("--only", nargs="+", default=["*"], help="run these alone, such as 'frey_*' or 'n1000_*'")
    add("--jobs", type=int, default=1, help="runs at a time; with more than 1, one thread each")
    add("--quick", action="store_true", help="every run, but short, in the subfolder quick")
    add("--docs", type=Path, help="the docs folder, to renew the figures and tables of paper.md")
    options = parser.parse_args()

    study = Study(
        options.data,
        options.out / "quick" if options.quick else options.out,
        _QUICK_ROWS if options.quick else int(options.rows),
        _QUICK_SCORED_ROWS if options.quick else None,
        None if options.jobs == 1 else 1,
    )
    chosen = [run for run in experiments() if any(fnmatch(run.name, p) for p in options.only)]
    if not chosen:
        parser.error(f"--only matches none of {', '.join(run.name for run in experiments())}")
    study.out.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(options.jobs) as pool:
        for line in (map if options.jobs == 1 else pool.map)(study.complete, chosen):
            print(line, flush=True)
    if all(map(study.results, experiments())):
        report.write(study)
        print(f"The figures and tables.md are in {study.out}")
        if options.docs:
            report.publish(study, options.docs)


if __name__ == "__main__":
    main()

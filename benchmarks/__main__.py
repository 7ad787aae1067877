"""Checks vaeber's answers, times it beside its peers, and prints the table of ratios."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import vaeber
from benchmarks.groups import DEFAULT, GROUPS
from benchmarks.suite import gate, machine, plot, report
from benchmarks.suite.inputs import Inputs

_HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_THREAD_POOLS = ("OMP", "OPENBLAS", "MKL", "NUMBA")


def main() -> int:
    options = _parse()
    if vaeber.info()["backend"] != "native":
        sys.exit("the benchmarks need the native backend: install vaeber with a C compiler")
    options.output.mkdir(parents=True, exist_ok=True)
    saved = json.loads(options.compare.read_text()) if options.compare else None
    failed = _run(options) if options.only else []

    if results := report.merge(options.output):
        text = report.summary(results)
        text += f"\n\n{report.comparison(results, saved)}" if saved else ""
        print(text)
        text += f"\n\n{report.details(results)}\n"
        (options.output / "report.md").write_text(text, "utf-8")
        (options.output / "results.json").write_text(json.dumps(results, indent=1))
        plot.draw(results, options.output / "speedup.png")
        print(f"\nEvery timing is in {options.output / 'report.md'}.", file=sys.stderr)
    if failed:
        print(f"These groups had errors or wrong answers: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


def _parse() -> argparse.Namespace:
    def existing(text: str) -> Path:
        if not Path(text).exists():
            raise argparse.ArgumentTypeError(f"{text} does not exist")
        return Path(text).resolve()

    def groups(text: str) -> list[str]:
        names = {"none": [], "all": list(GROUPS)}.get(text, text.split(","))
        if unknown := set(names) - set(GROUPS):
            raise argparse.ArgumentTypeError(f"no group is named {', '.join(sorted(unknown))}")
        return names

    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--data", type=existing, metavar="FOLDER", help="MNIST and Frey Face (default: synthetic)")
    add("--models", type=existing, metavar="FOLDER", help="trained weights (default: random)")
    add("--golden", type=existing, metavar="FILE", help="the trained models' expected values")
    add("--quick", action="store_true", help="a tenth of the work, to see that all of it runs")
    add("--only", type=groups, default=DEFAULT, metavar="GROUPS",
        help=f"some of {','.join(GROUPS)}; all; or none, to report again "
        f"(default: {','.join(DEFAULT)})")  # fmt: skip
    add("--output", type=Path, default=Path(".benchmarks"), metavar="DIR",
        help="results, merged with other groups there (default: %(default)s)")  # fmt: skip
    add("--compare", type=existing, metavar="FILE", help="the results.json of an earlier run")
    options = parser.parse_args()
    if options.golden and not (options.data and options.models):
        parser.error("--golden needs --data and --models")
    options.output = options.output.resolve()
    return options


def _run(options: argparse.Namespace) -> list[str]:
    """Passes the gate, measures the machine, and gives the groups that failed."""
    with tempfile.TemporaryDirectory(dir=options.output) as scratch:
        data, models = (folder and str(folder) for folder in (options.data, options.models))
        inputs = Inputs(scratch, data, models, options.quick)
        checks = gate.checks(inputs, options.golden)
        if not all(check["error"] <= check["limit"] for check in checks):
            sys.exit(f"{report.gate_table(checks)}\n\nAn answer is wrong, so nothing was timed.")
        run = {"inputs": asdict(inputs), "gate": checks, "started": time.time()}
        run["machine"] = machine.describe(Path(scratch))
        return [name for name in options.only if not _time(run | {"group": name}, options.output)]


def _time(run: dict[str, Any], output: Path) -> bool:
    """Runs one group under pytest-benchmark, in a process of its own."""
    name, group = run["group"], GROUPS[run["group"]]
    level = group.environment.get("VAEBER_ISA")
    if level and level not in run["machine"]["peak"]:
        print(f"{group.title}: skipped, since this CPU has no {level}", file=sys.stderr)
        return True
    print(f"{group.title}:", file=sys.stderr, flush=True)
    environment = {key: value for key, value in os.environ.items() if key not in _HANDICAPS}
    environment |= {f"{pool}_NUM_THREADS": str(run["machine"]["threads"]) for pool in _THREAD_POOLS}
    raw = Path(run["inputs"]["scratch"], f"{name}.json")
    command = [sys.executable, "-m", "pytest", "-c", "benchmarks/suite/pytest.ini"]
    command += ["benchmarks/suite/timing.py", f"--benchmark-json={raw}", f"--run={json.dumps(run)}"]
    status = subprocess.call(
        command,
        env=environment | group.environment,
        cwd=Path(__file__).parents[1],
        stdout=sys.stderr,
    )
    (output / raw.name).unlink(missing_ok=True)
    if raw.exists() and raw.stat().st_size:
        raw.rename(output / raw.name)
    return status == 0


if __name__ == "__main__":
    sys.exit(main())

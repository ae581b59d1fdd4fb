"""Run fuzz targets under atheris, from the checkout: python -m tests.fuzz [TARGET ...] [--seconds N]

Coverage guides only the Python parts. In native code, Numba checks array indices, and the targets compare answers.
A failing input is written to ./crash-* or ./timeout-*.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

# Compiled with bounds checks, so kept apart from the ordinary cache, whose key does not include them.
os.environ.update(NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(Path(__file__).parent / "__pycache__"))


def is_python(module: ModuleType) -> bool:
    """Instrumented bytecode would not compile, so modules with native code are left out."""
    return not re.search(r"numba|codegen", Path(module.__file__).read_text("utf-8"))


def fuzz(name: str, seconds: int) -> None:
    import atheris

    from tests.fuzz.targets import TARGETS

    for module in [module for key, module in sys.modules.items() if key.startswith("cpu_tbe") and is_python(module)]:
        members = list(vars(module).values())
        members += [inner for member in members if isinstance(member, type) for inner in vars(member).values()]
        for member in members:
            if type(member) is type(fuzz) and member.__module__ == module.__name__:
                atheris.instrument_func(member)
    run, seeds = TARGETS[name]
    corpus = Path(__file__).parent / "__pycache__" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        run(seed)  # compiles, which is no hang
        (corpus / f"seed-{number}").write_bytes(seed)
    options = [f"-max_total_time={seconds}", "-timeout=30", "-verbosity=0", "-print_final_stats=1"]
    atheris.Setup([name, str(corpus), *options], atheris.instrument_func(run))
    atheris.Fuzz()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", help="default: all")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    arguments = parser.parse_args()
    if len(arguments.targets) == 1:
        return fuzz(arguments.targets[0], arguments.seconds)

    from tests.fuzz.targets import TARGETS

    failed = []
    for name in arguments.targets or TARGETS:  # libFuzzer ends its process without cleaning up, so each gets its own
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "tests.fuzz", name, f"--seconds={arguments.seconds}"]
            print(f"== {name}", flush=True)
            if subprocess.run(command, env=os.environ | {"TMPDIR": folder}).returncode:
                failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


main()

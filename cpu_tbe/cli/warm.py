"""`cpu-tbe warm`."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cpu_tbe.cli.app import app
from cpu_tbe.errors import StorageError, printable

if TYPE_CHECKING:
    from cpu_tbe.model.model import Model

_PACKAGES = ("cpu_tbe", "cpu_tbe_server")
_NOT_SERVED = ("bench", "cli", "codegen", "torch")


def modules_with_loops() -> Iterator[str]:
    """All that `serve` and `score` could use, whatever their flags. Loops do not depend on the model."""
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        for path in sorted((root := Path(spec.origin).parent).rglob("*.py")):
            parts, source = path.relative_to(root).with_suffix("").parts, path.read_bytes()
            if parts[0] not in _NOT_SERVED and (b"@native(" in source or b"Threaded(" in source):
                yield ".".join((package, *parts)).removesuffix(".__init__")


def _warm_model(model: "Model", contexts: list[str]) -> None:
    model.warm()
    for context in [set(), *({name.strip() for name in columns.split(",")} for columns in contexts)]:
        for outputs in (
            dict.fromkeys([model.default_outputs, *((name,) for name in model.outputs)]) if model.outputs else ()
        ):
            model.warm_for(outputs, context)


@app.command()
def warm(
    model_dirs: Annotated[list[Path], typer.Argument(help="Snapshots, or folders of numbered ones for the newest.")],
    context: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B,...", help="Also for requests with these columns in `context`. Repeatable."),
    ] = None,
) -> None:
    """Compile now all that `serve` and `score` will need for these models, as when preparing an image or a volume.

    The code goes to NUMBA_CACHE_DIR if that is set. It is used only on the same kind of CPU, by the same versions.
    """
    from cpu_tbe.codegen.ahead import compiling_ahead
    from cpu_tbe.codegen.cache import current_cache
    from cpu_tbe.codegen.jit import warm_modules
    from cpu_tbe.codegen.target import current_target
    from cpu_tbe.model.model import Model
    from cpu_tbe.snapshot.root import Root

    snapshots, modules = [Root(folder).newest() for folder in model_dirs], list(modules_with_loops())
    with compiling_ahead(modules[::-1]):
        for snapshot in snapshots:
            _warm_model(Model.load(snapshot.folder, threads=1), context or [])
        warm_modules(modules, wait=False)
        warm_modules(modules)
    cache = current_cache()
    if cache.failure:
        tried = printable(" or ".join(map(str, cache.folders)))
        raise StorageError(f"cannot keep compiled code in {tried}: {cache.failure.strerror}; set NUMBA_CACHE_DIR")
    size, places = sum(path.stat().st_size for path in cache.used), {str(path.parent) for path in cache.used}
    print(f"{size / 1e6:.1f} MB of code for {current_target().cpu} are in {printable(' and '.join(sorted(places)))}.")

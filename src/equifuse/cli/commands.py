"""The commands and their options. Each imports what it needs itself, so that ``--help`` never waits for PyTorch."""

import json
import sys
from collections.abc import Callable
from enum import Enum
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from equifuse import __version__
from equifuse.cli.lammps import lammps
from equifuse.cli.mistakes import mistakes

if TYPE_CHECKING:
    import torch

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


class Dtype(str, Enum):
    float32 = "float32"
    float64 = "float64"
    float16 = "float16"
    bfloat16 = "bfloat16"


class Mode(str, Enum):
    forward = "forward"
    training = "training"
    forces = "forces"


Recipe = Annotated[Path, typer.Argument(help="A YAML recipe.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Plugins = Annotated[
    list[str] | None,
    typer.Option("--plugin", metavar="FILE|MODULE", help="Import this Python code first, for its transforms."),
]
Inputs = Annotated[
    str | None,
    typer.Option(metavar="YAML", help="Input specs, such as '{x: {domain: node, irreps: 8x0e+4x1o}}'."),
]


def _version(asked: bool) -> None:
    if asked:
        print(f"equifuse {__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show it and exit.")
    ] = False,
) -> None:
    """Check, time and export recipes of fused equivariant layers, and accelerate the trainers of force fields."""


@app.command()
def check(
    recipe: Recipe,
    inputs: Inputs = None,
    plugin: Plugins = None,
    tolerance: Annotated[float, typer.Option(min=0, help="The largest relative equivariance error.")] = 1e-6,
    as_json: Json = False,
) -> None:
    """Show a recipe's stages, costs and equivariance error.

    Also names outputs that are always zero, and inputs that nothing reads. Exits with 1 if the recipe is invalid, is
    not equivariant, or follows rounding noise on a perfect crystal.
    """
    from equifuse.cli import tables

    with mistakes(as_json):
        if not tolerance < float("inf"):
            raise ValueError(f"--tolerance must be finite, but got {tolerance}.")
        from equifuse.cli import inspection

        _import_plugins(plugin)
        report = inspection.check(recipe, _input_specs(inputs), tolerance)
    _show(report, tables.check, as_json)
    raise typer.Exit(0 if report["ok"] else 1)


@app.command()
def bench(
    recipe: Recipe,
    rows: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Rows of each input, or a graph's edges. Repeatable.  [default: 64, 4096]"),
    ] = None,
    dtype: Dtype = Dtype.float32,
    device: Annotated[str, typer.Option(help="A PyTorch device, such as cpu or cuda:0.")] = "cpu",
    mode: Annotated[Mode, typer.Option(help="No gradients, first ones, or training on forces.")] = Mode.forward,
    threads: Annotated[int | None, typer.Option(min=1, max=1024, help="CPU threads.  [default: PyTorch's]")] = None,
    seconds: Annotated[float, typer.Option(min=0.01, max=3600, help="How long to time each size.")] = 1.0,
    inputs: Inputs = None,
    plugin: Plugins = None,
    as_json: Json = False,
) -> None:
    """Time a recipe on this machine."""
    from equifuse.cli import tables

    with mistakes(as_json):
        import torch

        from equifuse.cli import timing
        from equifuse.pipeline.loader import load_with_lines

        _import_plugins(plugin)
        pipeline = load_with_lines(recipe, _input_specs(inputs)).pipeline
        place = _device(device)
        torch.set_num_threads(threads or torch.get_num_threads())
        kind = getattr(torch, dtype.value)
        report = {
            "ok": True,
            "file": str(recipe),
            "mode": mode.value,
            "dtype": dtype.value,
            "device": str(place),
            "threads": torch.get_num_threads(),
            "results": [timing.bench(pipeline, n, kind, place, mode.value, seconds) for n in rows or (64, 4096)],
        }
    _show(report, tables.bench, as_json)


@app.command()
def export(
    recipe: Recipe,
    weights: Annotated[Path, typer.Argument(help="The pipeline's state dict, from torch.save.", show_default=False)],
    path: Annotated[Path, typer.Argument(help="Where to write, without a suffix.", show_default=False)],
    target: Annotated[
        str | None, typer.Option(help="sse2, avx2, avx512, neon or native.  [default: avx2,avx512]")
    ] = None,
    double: Annotated[bool, typer.Option("--double", help="Compute in float64.")] = False,
    gradient: Annotated[
        list[str] | None, typer.Option(metavar="INPUT", help="Also give the gradient of the first output's sum.")
    ] = None,
    inputs: Inputs = None,
    plugin: Plugins = None,
    as_json: Json = False,
) -> None:
    """Write a recipe with its weights as an object file and a C header."""
    from equifuse.cli import tables

    with mistakes(as_json):
        import torch

        from equifuse import deployment
        from equifuse.pipeline import load
        from equifuse.potential import Potential

        _import_plugins(plugin)
        pipeline = load(recipe, _input_specs(inputs)).to(torch.float64 if double else torch.float32).eval()
        _load_weights(pipeline, weights)
        if isinstance(pipeline, Potential):
            from equifuse.ase import Calculator

            if gradient:
                raise ValueError("An exported potential always gives its forces. Remove --gradient.")
            files = Calculator(pipeline, "float64" if double else "float32").export(path, target=target)
        else:
            files = deployment.export(pipeline, path, target=target, gradients=gradient or ())
    _show({"ok": True, "object": str(files.object), "header": str(files.header)}, tables.export, as_json)


@app.command()
def transforms(plugin: Plugins = None, as_json: Json = False) -> None:
    """List the transforms, with their options and defaults."""
    from equifuse.cli import tables

    with mistakes(as_json):
        from equifuse.cli.catalogue import catalogue

        _import_plugins(plugin)
        report = {"ok": True, "transforms": catalogue()}
    _show(report, tables.transforms, as_json)


app.command()(lammps)


@app.command()
def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete the cached kernels.")] = False, as_json: Json = False
) -> None:
    """Show or clear the kernel cache. The variable EQUIFUSE_CACHE moves it."""
    from equifuse.backends import cache as kernels
    from equifuse.cli import tables

    with mistakes(as_json):
        before = len(kernels.entries())
        if clear:
            kernels.clear()
        sizes = [path.lstat().st_size for path in kernels.entries()]
    report = {"ok": True, "folder": str(kernels.folder()), "kernels": len(sizes), "bytes": sum(sizes)}
    if clear:
        report["removed"] = before
    _show(report, tables.cache, as_json)


@app.command(context_settings={"allow_extra_args": True, "allow_interspersed_args": False})
def run(
    context: typer.Context,
    command: Annotated[str, typer.Argument(help="A command such as mace_run_train, or a script.", show_default=False)],
) -> None:
    """Run a force field's own command, or a Python script, with its models accelerated.

    All that follows the command is passed on to it. The files that it writes open without equifuse.
    """
    from equifuse.cli import trainers

    with mistakes(as_json=False):
        script = trainers.find_script(command)
    trainers.run_script(script, context.args)


def _show(report: dict[str, Any], table: Callable[[dict[str, Any]], None], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        table(report)


def _import_plugins(plugins: list[str] | None) -> None:
    for position, name in enumerate(dict.fromkeys(plugins or ())):
        try:
            if spec := spec_from_file_location(f"equifuse_plugin_{position}_{Path(name).stem}", name):
                assert spec.loader is not None
                sys.modules[spec.name] = module_from_spec(spec)
                spec.loader.exec_module(sys.modules[spec.name])
            else:
                import_module(name)
        except Exception as error:
            raise ImportError(f"--plugin {name}: {type(error).__name__}: {error}") from error


def _input_specs(text: str | None) -> dict[str, Any] | None:
    from equifuse.pipeline import RecipeError, document
    from equifuse.pipeline.recipe import read_inputs

    try:
        return None if text is None else read_inputs(document.parse(text.encode()))
    except RecipeError as error:
        raise ValueError(f"--inputs: {error.cause}") from None


def _load_weights(pipeline: "torch.nn.Module", path: Path) -> None:
    import pickle

    import torch

    remedy = "Write it with torch.save(pipeline.state_dict(), ...)."
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (EOFError, pickle.UnpicklingError, RuntimeError):
        raise ValueError(f"{path} is damaged, or holds more than tensors, such as a whole model. {remedy}") from None
    if not isinstance(state, dict):
        raise ValueError(f"{path} holds a {type(state).__name__}, not a state dict. {remedy}")
    for name, own in pipeline.state_dict().items():
        given = state.get(name, own)
        if not isinstance(given, torch.Tensor):
            raise ValueError(f"{path} does not fit the recipe: its {name} is a {type(given).__name__}. {remedy}")
        if given.shape != own.shape:
            raise ValueError(
                f"{path} does not fit the recipe: its {name} has shape {tuple(given.shape)}, where the recipe has "
                f"{tuple(own.shape)}. Give the recipe and the inputs that these weights were trained with."
            )
    missing, unexpected = pipeline.load_state_dict(state, strict=False)
    if missing or unexpected:
        problem = f"lacks {missing[0]}" if missing else f"has {unexpected[0]}, which the recipe lacks"
        raise ValueError(f"{path} does not fit the recipe: it {problem}. {remedy}")


def _device(name: str) -> "torch.device":
    import torch

    try:
        torch.zeros(1, device=name).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"--device {name} cannot be used here: {str(error).splitlines()[0]}") from None
    return torch.device(name)

"""The command line. Its modules import the library inside each command, so that `--help` is fast."""

import sys
from collections.abc import Callable

import typer

from ampkit.cli import camera, ct, demo, evaluate, info, measure, mri, recover, theory, train
from ampkit.cli.reporting import EXIT_BAD_INPUT

_MEMORY_MESSAGE = "out of memory: check the sizes given, lower --workers or --slab-depth, or use a larger machine"

app = typer.Typer(
    help="Recover signals from few measurements, with error bars.\n\n"
    "Exit status: 0 success; 2 bad input, or an output that cannot be written; 3 some signals did not converge.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.run_demo,
    "recover": recover.recover_signals,
    "mri": mri.reconstruct_mri,
    "ct": ct.reconstruct_ct,
    "deconvolve": camera.deconvolve_images,
    "inpaint": camera.inpaint_images,
    "denoise": camera.denoise_images,
    "train": train.train_prior,
    "measure": measure.measure_signals,
    "evaluate": evaluate.evaluate_result,
    "info": info.print_info,
    "plan": theory.plan_measurements,
    "phase-diagram": theory.measure_phase_diagram,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)


def main() -> None:
    """Run the command in `sys.argv`. An expected error becomes one line on stderr and exit status 2."""
    try:
        app(prog_name="ampkit")
    except (ValueError, TypeError, OSError, ImportError, MemoryError, FloatingPointError) as error:
        message = _MEMORY_MESSAGE if isinstance(error, MemoryError) else " ".join(str(error).split())
        print(f"ampkit: {message}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)

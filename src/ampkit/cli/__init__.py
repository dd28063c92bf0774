"""The command line. Its modules import the library inside each command, so that `--help` is fast."""

import sys
from collections.abc import Callable

import typer

from ampkit.cli import demo, evaluate, imaging, info, measure, recover, theory, train
from ampkit.cli.reporting import EXIT_BAD_INPUT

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
    "mri": imaging.reconstruct_mri,
    "ct": imaging.reconstruct_ct,
    "deconvolve": imaging.deconvolve_images,
    "inpaint": imaging.inpaint_images,
    "denoise": imaging.denoise_images,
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
        print(f"ampkit: {' '.join(str(error).split()) or 'out of memory'}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)

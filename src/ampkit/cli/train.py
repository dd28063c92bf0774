"""The `train` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ampkit
from ampkit.cli import options
from ampkit.cli.reporting import print_report

if TYPE_CHECKING:
    from ampkit.backend.types import Array

_FAMILY_CLASS_NAMES = {
    "grbm": "GRBM",
    "support": "SupportRBM",
    "factorized": "Factorized",
    "mixture": "GaussianMixture",
    "neural": "Neural",
    "image": "ImagePrior",
}
_RESUMABLE_FAMILIES = ("auto", "grbm", "support", "neural", "image")


def train_prior(
    source: Annotated[
        str, typer.Argument(metavar="EXAMPLES", help="An array with one example per row, or a directory of images.")
    ],
    output: options.Output,
    family: Annotated[
        str, typer.Option(help=f"auto compares the families on held-out examples; or {', '.join(_FAMILY_CLASS_NAMES)}.")
    ] = "auto",
    time_limit: Annotated[
        float | None, typer.Option(help="The maximum training time in seconds. For auto, 540 by default.")
    ] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="Save progress here, and keep the file. By default, OUTPUT.checkpoint.")
    ] = None,
    window: Annotated[
        int | None, typer.Option(min=1, help="EXAMPLES is one long recording: learn from windows of this many samples.")
    ] = None,
    shape: options.SignalShape = None,
    order: options.Order = None,
    signals: options.Signals = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Learn a prior from examples. After an interruption, the same command resumes."""
    from ampkit.backend import checks
    from ampkit.io.atomic import lock_output
    from ampkit.io.orientation import load_dense_array, read_signals
    from ampkit.io.reading import make_table_options
    from ampkit.priors.examples import MIN_GROUP_SIZE, Examples, split_recording
    from ampkit.priors.learning import MIN_EXAMPLE_COUNT
    from ampkit.streaming.inputs import reshape_signals

    family = family.lower()
    checks.check_choice("--family", family, ("auto", *_FAMILY_CLASS_NAMES))
    if checkpoint is not None and family not in _RESUMABLE_FAMILIES:
        raise ValueError(f"--checkpoint requires --family {', '.join(_RESUMABLE_FAMILIES)}, got {family}")
    if checkpoint is not None and checkpoint.resolve() == output.resolve():
        raise ValueError(f"--checkpoint must differ from the output, got {checkpoint} for both")
    if window is not None and (shape or signals):
        raise ValueError(
            "--window reads one (samples,) or (samples, channels) recording, so it excludes --shape and --signals"
        )
    options.check_outputs([source], output, (".safetensors",))
    checkpoint_path = checkpoint or output.with_name(output.name + ".checkpoint")
    fit_options: dict[str, Any] = {"checkpoint": checkpoint_path} if family in _RESUMABLE_FAMILIES else {}
    if time_limit is not None:
        fit_options["time_limit"] = checks.check_number("--time-limit", time_limit, 0, ends="(]")

    def fit_examples() -> tuple[ampkit.priors.LearnedPrior, dict[str, object]]:
        if window is None:
            signal_shape = options.parse_shape(shape)
            rows = read_signals(source, signals, decimal, header=header).rows
            rows = reshape_signals(rows, signal_shape, order, source)
        else:
            signal_shape = None
            recording = load_dense_array(source, None, make_table_options(decimal, header))[:]
        try:
            if window is not None:
                rows = split_recording(recording, window)[0]
            examples = Examples(rows, MIN_EXAMPLE_COUNT if family == "auto" else MIN_GROUP_SIZE, signal_shape)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{source}: {str(error).replace('X must', 'the array must')}") from None
        summary: dict[str, object] = {"examples": examples.count, "shape": examples.shape}
        if family == "auto":
            X = examples if window is None else recording
            return ampkit.learn_prior(X, window=window, seed=seed, **fit_options), summary
        untrained = getattr(ampkit.priors, _FAMILY_CLASS_NAMES[family])(
            **{} if family == "factorized" else {"seed": seed}
        )
        return untrained.fit(examples, **(fit_options if family in _RESUMABLE_FAMILIES else {})), summary

    with lock_output(output):
        try:
            prior: ampkit.priors.LearnedPrior
            if family in ("auto", "neural", "image") and (paths := _list_photographs(Path(source))):
                images = map(_read_color_image, paths)
                prior = ampkit.priors.ImagePrior(seed=seed).fit(images, channel_axis=-1, **fit_options)
                summary: dict[str, object] = {"examples": len(paths)}
            else:
                prior, summary = fit_examples()
        except KeyboardInterrupt:
            if checkpoint_path.exists():
                print(f"ampkit: interrupted; the same command resumes from {checkpoint_path}", file=sys.stderr)
            raise
        prior.save(output)
        if checkpoint is None and family in _RESUMABLE_FAMILIES:
            checkpoint_path.unlink(missing_ok=True)
    report = summary | {"compared": prior.comparison}
    excluded_count = prior.facts.get("excluded_example_count") or None
    print_report(
        report | {"family": type(prior).__name__, "excluded_outliers": excluded_count, "output": output}, as_json
    )


def _list_photographs(directory: Path) -> list[Path]:
    """Return the files of a directory of large images, which only `ImagePrior` suits, or else no files."""
    from ampkit.io.images import list_image_files
    from ampkit.priors.neural.prior import MAX_NONSTATIONARY_SIZE

    paths = list_image_files(directory) if directory.is_dir() else []
    return paths if paths and min(_read_color_image(paths[0]).shape[:2]) > MAX_NONSTATIONARY_SIZE else []


def _read_color_image(path: Path) -> Array:
    """Return a (height, width, 3) view of a grey or colour image."""
    import numpy as np

    image = ampkit.io.read_array(path)
    return np.broadcast_to(image[..., None], (*image.shape, 3)) if image.ndim == 2 else image

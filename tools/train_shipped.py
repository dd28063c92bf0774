"""Retrain a shipped MNIST prior: python tools/train_shipped.py NAME --data DATA. It resumes if interrupted."""

import argparse
from pathlib import Path

import numpy as np

import ampkit
from ampkit import priors
from ampkit.operators import random_matrix

VALIDATION_COUNT = 6000  # The first training digits are for validation, the demo and the tests.
UNFITTED_PRIORS = {
    "mnist-factorized": lambda: priors.Factorized(),
    "mnist-support": lambda: priors.SupportRBM(epochs=20),
    "mnist-grbm": lambda: priors.GRBM(epochs=40),
    "mnist-best": lambda: priors.Neural(steps=24_000),
}


def create_digits_card(prior, validation):
    signals, errors = validation[:1000].reshape(1000, -1), {}
    for rows in (40, 78, 118, 157):
        rng = np.random.default_rng(rows)
        A = random_matrix(rows, 784, seed=rng)
        result = ampkit.recover(signals @ A.T + 1e-4 * rng.standard_normal((1000, rows)), A, prior, noise_var=1e-8)
        errors[f"M = {rows}"] = float(f"{np.mean((result.mean.reshape(1000, -1) - signals) ** 2):.2g}")
    return {
        "data": "MNIST training digits 6,001 to 60,000, scaled to [0, 1]",
        "credit": "Yann LeCun, Corinna Cortes and Christopher Burges",
        "validation": "MSE on the first 1,000 training digits, Gaussian matrix, noise variance 1e-8",
        "error": errors,
    }


def load_examples(data):
    digits = ampkit.io.read_array(data / "mnist" / "train-images-idx3-ubyte.gz")
    return digits[VALIDATION_COUNT:], digits[:VALIDATION_COUNT]


def save_shipped_prior(name, prior, validation):
    card = create_digits_card(prior, validation)
    card["command"] = f"python tools/train_shipped.py {name} --data DATA"
    prior.with_notes(card=card).save(Path(__file__).parents[1] / "src/ampkit/priors/shipped" / f"{name}.safetensors")
    print(name, card["error"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=UNFITTED_PRIORS)
    parser.add_argument("--data", type=Path, required=True, help="a directory with mnist/")
    arguments = parser.parse_args()
    training, validation = load_examples(arguments.data)
    checkpoint = Path(f"{arguments.name}.checkpoint")
    options = {} if arguments.name == "mnist-factorized" else {"checkpoint": checkpoint}
    save_shipped_prior(arguments.name, UNFITTED_PRIORS[arguments.name]().fit(training, **options), validation)
    checkpoint.unlink(missing_ok=True)

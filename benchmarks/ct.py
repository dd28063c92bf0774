"""CT beside svmbir, algotom, total variation and filtered back-projection. The peers are tuned against the score."""

from functools import partial

import numpy as np
import scipy
import skimage
from ct_problems import build_cases
from harness import make_row, run_in_subprocess, run_sections, time_call

from ampkit import imaging

SHARPNESS_VALUES = 0, 1.5, 3
TOTAL_VARIATION_WEIGHTS = 0.03, 0.1, 0.3


def run_svmbir(sinogram, angles, sharpness, thread_count):
    import svmbir

    side = sinogram.shape[-1]
    stack = np.ascontiguousarray(sinogram.reshape(-1, *sinogram.shape[-2:]).swapaxes(0, 1))
    grid = {"num_rows": side | 1, "num_cols": side | 1, "center_offset": side // 2 - (side - 1) / 2}
    volume = svmbir.recon(stack, -angles - np.pi / 2, sharpness=sharpness, num_threads=thread_count, verbose=0, **grid)
    return volume[:, :side, :side].squeeze()


def remove_stripes(sinogram):
    from algotom.prep.removal import remove_all_stripe

    return -np.log(remove_all_stripe(np.exp(-sinogram), 3.0, 31, 9))


def run_back_projection(sinogram, angles, filter_name):
    return skimage.transform.iradon(sinogram.T, np.degrees(angles), filter_name=filter_name)


def build_sparse_projector(size, angles):
    """Parallel-beam line integrals in scikit-image's geometry, from four sub-pixels with linear interpolation."""
    rows, columns = np.mgrid[:size, :size].reshape(2, -1) - size // 2
    views = []
    for angle in angles:
        view = scipy.sparse.csr_array((size + 2, size * size), dtype=np.float32)
        for row_offset, column_offset in ((-0.25, -0.25), (-0.25, 0.25), (0.25, -0.25), (0.25, 0.25)):
            position = (columns + column_offset) * np.cos(angle) - (rows + row_offset) * np.sin(angle) + size // 2 + 1
            left = np.floor(position).astype(int)
            for index, weight in ((left, left + 1 - position), (left + 1, position - left)):
                entries = (weight.astype(np.float32) / 4, (index.clip(0, size + 1), np.arange(size * size)))
                view = view + scipy.sparse.csr_array(entries, view.shape)
        views.append(view[1:-1])
    return scipy.sparse.vstack(views, "csr")


def solve_total_variation(projector, sinogram, weight, iteration_count=1000):
    """Minimise ‖A x - y‖² / 2 + weight TV(x) over x ≥ 0, by the primal-dual method of Chambolle and Pock."""
    size = sinogram.shape[1]
    norm = np.sqrt(sinogram.size)  # Just above the projector's norm.
    matrix, y = (projector * (8**0.5 / norm)).astype(np.float32), sinogram.ravel() * 8**0.5 / norm
    weight, step = weight * 8 / norm**2, 0.24
    image, data_dual, dual = np.zeros((size, size)), np.zeros(len(y)), np.zeros((2, size, size))
    extrapolated = image
    for _ in range(iteration_count):
        data_dual = (data_dual + step * (matrix @ extrapolated.ravel() - y)) / (1 + step)
        dual[0, :-1] += step * np.diff(extrapolated, axis=0)
        dual[1, :, :-1] += step * np.diff(extrapolated, axis=1)
        dual /= np.maximum(1, np.hypot(*dual) / weight)
        divergence = np.diff(dual[0], axis=0, prepend=0) + np.diff(dual[1], axis=1, prepend=0)
        update = np.maximum(image - step * ((matrix.T @ data_dual).reshape(size, size) - divergence), 0)
        image, extrapolated = update, 2 * update - image
    return image


def tune_peer(cases, runs, prepare):
    """Return the mean over the cases of the best score of `run(sinogram, angles)`, and those runs' total seconds."""

    def evaluate(case, run):
        estimate, seconds = time_call(lambda: run(prepare(case.sinogram), case.angles), 1, warm_up=False)
        return case.compute_score(estimate), seconds

    scores, seconds = np.transpose([max(evaluate(case, run) for run in runs) for case in cases])
    return scores.mean(), seconds.sum()


def evaluate_protocol(options, name):
    cases = build_cases(options.data, name)
    results, seconds = time_call(lambda: [case.run_ampkit() for case in cases], 1)
    pairs = list(zip(cases, results, strict=True))
    peers = {}
    if cases[0].geometry is None:
        prefix, prepare = ("algotom and ", remove_stripes) if name == "rock-stripes" else ("", np.asarray)
        runs = [partial(run_svmbir, sharpness=value, thread_count=options.threads) for value in SHARPNESS_VALUES]
        tune_peer(cases, runs[:1], prepare)  # Builds svmbir's system matrix, which it caches on disk.
        peers[f"{prefix}svmbir"] = tune_peer(cases, runs, prepare)
        svmbir_seconds = peers[f"{prefix}svmbir"][1]
        if cases[0].truth is None:
            runs = [partial(run_back_projection, filter_name=filter_name) for filter_name in ("ramp", "hann")]
            peers[f"{prefix}back-projection"] = tune_peer(cases, runs, prepare)
    if name == "ct-20":
        projector = build_sparse_projector(cases[0].sinogram.shape[1], cases[0].angles)
        runs = [lambda y, _, w=weight: solve_total_variation(projector, y, w) for weight in TOTAL_VARIATION_WEIGHTS]
        peers["total variation"] = tune_peer(cases, runs, np.asarray)
    score = np.mean([case.compute_score(result.mean) for case, result in pairs])
    cells = {peer: f"{peer_score:.2f} dB in {peer_seconds:.2g} s" for peer, (peer_score, peer_seconds) in peers.items()}
    yield make_row(name, f"{score:.2f} dB in {seconds:.2g} s", cells)
    if peers:
        yield make_row(f"{name}: time over svmbir's", seconds / svmbir_seconds, digits=2)
    yield make_row(f"{name}: converged", f"{sum(result.converged for result in results)} of {len(results)}")
    if cases[0].truth is not None:
        ratios = [np.mean((result.mean - case.truth) ** 2) / result.variance.mean() for case, result in pairs]
        yield make_row(f"{name}: MSE over variance", ratios, digits=2)


def benchmark_scans(options):
    for name in ("ct-20", "rock-100", "rock-stripes", "rock-450"):
        yield from evaluate_protocol(options, name)


def benchmark_volumes(options):
    for name in ("ct-volume", "ct-cone"):
        yield from evaluate_protocol(options, name)


def run_algotom_preview(sinogram, angles):
    from algotom.prep.calculation import find_center_vo
    from algotom.rec.reconstruction import fbp_reconstruction

    center = find_center_vo(sinogram, ncore=1)
    return fbp_reconstruction(remove_stripes(sinogram), center, angles, apply_log=False, gpu=False, ncore=1)


def benchmark_preview(options):
    (case,) = build_cases(options.data, "rock-450")
    seconds = time_call(partial(imaging.preview_ct, case.sinogram, case.angles))[1]
    peer_seconds = time_call(partial(run_algotom_preview, case.sinogram, case.angles))[1]
    yield make_row("preview, 500² with 450 views", seconds, {"algotom": peer_seconds}, unit=" s", digits=2)


SCALING_SCRIPT = """
import time, numpy as np, skimage, ampkit

def time_reconstruction(side, view_count, slice_count):
    phantom = skimage.transform.resize(skimage.data.shepp_logan_phantom(), (side, side)).astype(np.float32)
    angles = np.arange(view_count) * np.pi / view_count
    sinogram = ampkit.operators.FourierRadon(side, angles).forward(phantom).reshape(view_count, side)
    noise = np.random.default_rng(0).standard_normal((slice_count, view_count, side), np.float32)
    stack = (sinogram + 0.005 * sinogram.max() * noise) / side
    start = time.perf_counter()
    ampkit.imaging.reconstruct_ct(stack, angles)
    return time.perf_counter() - start

time_reconstruction(64, 32, 1)
print(*[time_reconstruction(*shape) for shape in {shapes}])
"""


def benchmark_scaling(options):
    script = SCALING_SCRIPT.format(shapes=[(500, 450, 1), (2500, 1800, 1)])
    small, large, memory = run_in_subprocess(script, options.threads)
    yield make_row("2,500² with 1,800 views: time", large, unit=" s")
    yield make_row("2,500² with 1,800 views: time over that of 500² with 450", large / small, digits=2)
    yield make_row("2,500² with 1,800 views: peak memory", memory, unit=" GB", digits=2)


def benchmark_stack(options):
    script = SCALING_SCRIPT.format(shapes=[(256, 180, 16)])
    serial, parallel = (run_in_subprocess(script, thread_count)[0] for thread_count in (1, 2))
    yield make_row("16 slices of 256²: speed on two threads over one", serial / parallel, digits=2)


if __name__ == "__main__":
    run_sections(__doc__, benchmark_scans, benchmark_volumes, benchmark_preview, benchmark_scaling, benchmark_stack)

"""Arithmetic on `(batch, planes, height, width)` images, for NumPy and PyTorch."""

from ampkit.priors.unet import Backend, BackendArray

type Matrix = tuple[tuple[float, ...], ...]

# To luminance and two chrominances, which are nearly independent.
COLOR_ROTATION: Matrix = (3**-0.5, 3**-0.5, 3**-0.5), (2**-0.5, 0.0, -(2**-0.5)), (6**-0.5, -2 * 6**-0.5, 6**-0.5)
INVERSE_ROTATION: Matrix = tuple(zip(*COLOR_ROTATION, strict=True))
VARIANCE_ROTATION: Matrix = tuple(tuple(entry**2 for entry in row) for row in INVERSE_ROTATION)


def compute_plane_mean(values: BackendArray) -> BackendArray:
    return values.mean((2, 3))[..., None, None]


def rotate_colors(backend: Backend, planes: BackendArray, plane_count: BackendArray, matrix: Matrix) -> BackendArray:
    """Multiply the planes of colour images by `matrix`, and leave other images as they are."""
    if planes.shape[1] < len(matrix):
        return planes
    rows = [sum(weight * planes[:, index] for index, weight in enumerate(row)) for row in matrix]
    return backend.namespace.where(plane_count == len(matrix), backend.namespace.stack(rows, axis=1), planes)


def apply_box_filter(backend: Backend, images: BackendArray) -> BackendArray:
    """Return the 5 × 5 mean, with the edges repeated."""
    xp = backend.namespace
    rows = xp.concat([images[:, :, :1]] * 2 + [images] + [images[:, :, -1:]] * 2, axis=2)
    pairs = rows[:, :, :-1] + rows[:, :, 1:]
    summed = pairs[:, :, :-3] + pairs[:, :, 2:-1] + rows[:, :, 4:]
    columns = xp.concat([summed[..., :1]] * 2 + [summed] + [summed[..., -1:]] * 2, axis=3)
    pairs = columns[..., :-1] + columns[..., 1:]
    return (pairs[..., :-3] + pairs[..., 2:-1] + columns[..., 4:]) / 25

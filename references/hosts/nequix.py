"""Nequix with fresh weights, as the file that its own code writes."""

from pathlib import Path
from typing import Any

MP_1 = {
    "atomic_numbers": [*range(1, 84), *range(89, 95)],
    "cutoff": 6.0,
    "hidden_irreps": "128x0e + 64x1o + 32x2e + 32x3o",
    "lmax": 3,
    "n_layers": 4,
    "radial_basis_size": 8,
    "radial_mlp_size": 64,
    "radial_mlp_layers": 2,
    "radial_polynomial_p": 6.0,
    "mlp_init_scale": 4.0,
    "index_weights": False,
    "layer_norm": True,
    "shift": 0.2,
    "scale": 0.8,
    "avg_n_neighbors": 57.0,
}


def save(path: Path, settings: dict[str, Any]) -> Path:
    """Every array is drawn, so that the gains and the atoms' energies matter too."""
    import equinox
    import jax
    import numpy as np
    from nequix.model import Nequix, save_model

    options = {name: x for name, x in settings.items() if name != "atomic_numbers"}
    shapes = equinox.filter_eval_shape(Nequix, jax.random.key(0), len(settings["atomic_numbers"]), **options)
    rng = np.random.default_rng(0)

    def drawn(key: Any, leaf: Any) -> Any:
        x = rng.normal(size=leaf.shape)
        if "radial_mlp" in (name := jax.tree_util.keystr(key)):
            x *= 2 / len(x) ** 0.5
        return (1 + 0.2 * x if "affine" in name else x).astype(np.float32)

    save_model(path, jax.tree_util.tree_map_with_path(drawn, shapes), settings)
    return path


def calculator(path: Path) -> Any:
    from nequix.calculator import NequixCalculator

    return NequixCalculator(model_path=path, use_kernel=False)

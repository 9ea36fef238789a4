"""How much each component's effect varies across settings and prompt counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from .intervals import Estimate, Sample, jackknife, mean

Cells = Float[np.ndarray, "draw setting component"]


def angle(cells: Float[np.ndarray, "cell component"]) -> np.ndarray:
    """arctan of CV = sd / |mean|. It stays finite as the mean nears 0, so intervals use it."""
    return np.arctan2(cells.std(0, ddof=1), np.abs(cells.mean(0)))


def variance_shares(cells: Cells, ablations: Sequence[str]) -> Float[np.ndarray, "3 component"]:
    """Nested: between ablations, between corruptions within one, between draws within those."""
    same = np.equal.outer(ablations, ablations).astype(float)
    by_setting = cells.mean(0)
    by_ablation = same / same.sum(1, keepdims=True) @ by_setting
    parts = [
        ((by_ablation - by_setting.mean(0)) ** 2).mean(0),
        ((by_setting - by_ablation) ** 2).mean(0),
        ((cells - by_setting) ** 2).mean((0, 1)),
    ]
    return np.array(parts) / sum(parts)


def variation(draws: Sequence[Sample], ablations: Sequence[str]) -> dict[str, Any]:
    """Columns of the sensitivity table.

    A draw's values are [prompt, setting, component + 1], the extra one being m(full) - m(empty).
    """
    cells = [mean(draw) for draw in draws]
    scalable = np.array([cell[:, -1].clear_of_zero() for cell in cells])

    def statistics(*means: np.ndarray) -> list[np.ndarray]:
        effects, scales = np.stack(means)[..., :-1], np.stack(means)[..., -1:]
        flat = effects.reshape(-1, effects.shape[-1])
        scaled = (effects / scales)[scalable] if scalable.sum() > 1 else flat * np.nan
        shares = variance_shares(effects, ablations)
        return [flat.mean(0), flat.std(0, ddof=1), angle(flat), angle(scaled), *shares]

    found = jackknife(statistics, *draws)
    level = 1 - 0.05 / scalable.size  # one false alarm in 20 over all the cells
    signs = np.concatenate([(np.sign(c.value) * c.clear_of_zero(level))[:, :-1] for c in cells])
    nonzero = signs.any(0)
    columns = found[0].columns("mean") | found[1].columns("sd", (0, np.inf))
    columns |= _cv("cv", found[2].where(nonzero)) | _cv("cv_normalized", found[3].where(nonzero))
    for index, name in enumerate(("ablation", "corruption", "sampling"), start=4):
        columns |= found[index].columns(f"share_{name}", (0, 1))
    unscaled = (
        f"cv_normalized leaves out {(~scalable).sum()} of {scalable.size} settings, in which "
        "m(full) - m(empty) may be 0"
    ) * (not scalable.all())
    return columns | {
        "both_signs": (signs > 0).any(0) & (signs < 0).any(0),
        "reason": np.where(nonzero, unscaled, "no setting's effect differs from 0"),
    }


def _cv(name: str, angles: Estimate) -> dict[str, Any]:
    cv = np.tan(angles.value)
    return {
        name: cv,
        f"{name}_se": angles.se * (1 + cv**2),
        f"{name}_lo": np.tan(np.maximum(angles.lo, 0)),
        f"{name}_hi": np.where(angles.hi >= np.pi / 2, np.inf, np.tan(angles.hi)),
    }

"""A synthetic imaging cohort with the structure of the one in the brain-Shapley paper. It has no real data.

Each measure is log-normal around a rounded typical value. Its score is the sum of latent factors (head size,
measure type, region group, hemisphere, bilateral pair), an age effect, and heavy-tailed noise whose scale
depends on scan quality.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray
from shapward.errors import OptionError
from shapward.groups.brain_regions import brain_groups

AGE_DEPENDENT_GROUPS = ("Ventricle", "Thalamus", "Frontal Lobe")
"""The groups with the strongest simulated effect of age."""

AGE_INDEPENDENT_GROUPS = ("Caudate", "Pallidum")
"""The groups that are independent of age."""

# Desikan-Killiany-Tourville regions: area (mm²), thickness (mm), thinning with age.
_CORTICAL_REGIONS = {
    "caudalanteriorcingulate": (950, 2.7, 0.05),
    "caudalmiddlefrontal": (2200, 2.8, 0.33),
    "cuneus": (2100, 2.0, 0.08),
    "entorhinal": (450, 3.3, 0.14),
    "fusiform": (2800, 2.9, 0.18),
    "inferiorparietal": (4900, 2.7, 0.27),
    "inferiortemporal": (3500, 3.0, 0.12),
    "insula": (2000, 3.2, 0.15),
    "isthmuscingulate": (1050, 2.5, 0.16),
    "lateraloccipital": (5200, 2.3, 0.10),
    "lateralorbitofrontal": (3000, 2.8, 0.20),
    "lingual": (3200, 2.0, 0.08),
    "medialorbitofrontal": (1650, 2.6, 0.18),
    "middletemporal": (4300, 2.9, 0.22),
    "paracentral": (1650, 2.7, 0.24),
    "parahippocampal": (650, 2.7, 0.12),
    "parsopercularis": (1400, 2.8, 0.35),
    "parsorbitalis": (680, 2.8, 0.26),
    "parstriangularis": (1600, 2.6, 0.38),
    "pericalcarine": (1500, 1.7, 0.02),
    "postcentral": (4600, 2.3, 0.24),
    "posteriorcingulate": (1300, 2.7, 0.14),
    "precentral": (4700, 2.7, 0.35),
    "precuneus": (3900, 2.6, 0.28),
    "rostralanteriorcingulate": (1000, 2.9, 0.10),
    "rostralmiddlefrontal": (4000, 2.6, 0.38),
    "superiorfrontal": (8400, 2.9, 0.46),
    "superiorparietal": (4400, 2.4, 0.22),
    "superiortemporal": (5100, 3.0, 0.30),
    "supramarginal": (3400, 2.7, 0.29),
    "transversetemporal": (400, 2.7, 0.08),
}
# Volume (mm³), its log-scale standard deviation and decline with age; mean intensity and its decline.
_STRUCTURES = {
    "{side}-Lateral-Ventricle": (12000, 0.48, -0.50, None, 0),
    "{side}-Inf-Lat-Vent": (520, 0.50, -0.48, None, 0),
    "3rd-Ventricle": (1450, 0.36, -0.58, None, 0),
    "4th-Ventricle": (1900, 0.28, -0.10, None, 0),
    "5th-Ventricle": (2, 0.90, 0.0, None, 0),
    "{side}-Cerebellum-White-Matter": (15500, 0.14, 0.26, 87, 0.10),
    "{side}-Cerebellum-Cortex": (56000, 0.10, 0.16, 64, -0.08),
    "{side}-Thalamus-Proper": (7000, 0.10, 0.42, 88, 0.40),
    "{side}-Caudate": (3400, 0.12, 0.0, 79, 0.0),
    "{side}-Putamen": (4700, 0.11, 0.22, 86, -0.16),
    "{side}-Pallidum": (1950, 0.12, 0.0, 100, 0.0),
    "{side}-Hippocampus": (4050, 0.10, 0.30, 69, 0.10),
    "{side}-Amygdala": (1650, 0.13, 0.26, 70, 0.12),
    "{side}-Accumbens-area": (470, 0.19, 0.36, 74, -0.14),
    "{hemisphere}CerebralWhiteMatterVol": (238000, 0.12, 0.18, None, 0),
    "CC_Anterior": (930, 0.16, 0.20, 104, 0.22),
    "CC_Mid_Anterior": (520, 0.24, 0.27, 97, 0.24),
    "CC_Central": (530, 0.22, 0.26, 96, 0.20),
    "CC_Mid_Posterior": (520, 0.20, 0.20, 92, 0.18),
    "CC_Posterior": (1020, 0.15, 0.0, 104, 0.12),
}


class _Loadings(NamedTuple):
    head_size: float
    measure_type: float
    group: float
    bilateral_pair: float
    noise: float
    decimals: int  # FreeSurfer's output precision, which produces ties


_LOADINGS = {
    "area": _Loadings(0.60, 0.30, 0.28, 0.35, 0.56, 0),
    "thickness": _Loadings(-0.04, 0.55, 0.32, 0.42, 0.52, 3),
    "volume": _Loadings(0.52, 0.22, 0.42, 0.46, 0.36, 1),
    "ventricle": _Loadings(0.36, 0.0, 0.50, 0.46, 0.30, 1),
    "intensity": _Loadings(0.05, 0.58, 0.42, 0.42, 0.44, 4),
}
_BRAIN_AGE_GAP_SD = 0.42
"""Standard deviation of the brain age gap, in standard deviations of age. It bounds the attainable R²."""


class _Measure(NamedTuple):
    name: str  # contains {side} or {hemisphere} if the measure is bilateral
    measure_type: str
    typical_value: float
    log_sd: float
    age_slope: float


def simulate_cohort(n: int = 2000, seed: int = 0) -> pd.DataFrame:
    """Simulate a brain imaging cohort.

    Parameters
    ----------
    n : int
        The number of subjects.
    seed : int
        The random seed.

    Returns
    -------
    DataFrame of shape (n, 184)
        The columns `participant_id` (`SIMULATED-00001` ...), `age` (years), `sex`, `icv` (intracranial
        volume, mm³), `intelligence` (0 to 13), then 179 FreeSurfer measures that `brain_groups` assigns
        to 16 groups. In a large cohort the measures explain about 59% of the variance of age and 6% of
        that of intelligence.

    Examples
    --------
    >>> simulate_cohort(50).shape
    (50, 184)
    """
    if not isinstance(n, int | np.integer) or n < 1:
        raise OptionError(f"n must be an integer of at least 1, got {n!r}.")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise OptionError(f"seed must be an integer of at least 0, got {seed!r}.")
    rng = np.random.default_rng(seed)

    @cache
    def get_latent_factor(*factor_key: str) -> FloatArray:
        """Return a standard normal latent factor of shape (n,), drawn once for each `factor_key`."""
        return rng.standard_normal(n)

    age = 39 + 31 * rng.beta(1.7, 1.6, n)
    is_male = rng.random(n) < 0.48
    head_size = 1.2 * (is_male - 0.48) + 0.8 * get_latent_factor("size")
    brain_age = (age - 55) / 7.5 + _BRAIN_AGE_GAP_SD * get_latent_factor("pace")
    noise_scale = np.exp(0.2 * get_latent_factor("scan quality"))

    measures = {}
    for measure in _list_measures():
        sides = [("Left", "lh"), ("Right", "rh")] if "{" in measure.name else [("", "")]
        names = [measure.name.format(side=side, hemisphere=hemisphere) for side, hemisphere in sides]
        (group,) = brain_groups(names)
        loadings = _LOADINGS[measure.measure_type]
        shared_score = (
            loadings.head_size * head_size
            + loadings.measure_type * get_latent_factor(measure.measure_type)
            + loadings.group * get_latent_factor(group, measure.measure_type)
            + loadings.bilateral_pair * get_latent_factor(measure.name)
            - measure.age_slope
            * _compute_age_decline(
                brain_age + 0.4 * get_latent_factor("pace", group), measure.measure_type, is_male
            )
        )
        for name, (side, _) in zip(names, sides, strict=True):
            noise = loadings.noise * noise_scale * rng.standard_t(8, n) * 0.85 + 0.12 * get_latent_factor(
                side, measure.measure_type
            )
            value = measure.typical_value * np.exp(measure.log_sd * (shared_score + noise))
            measures[name] = value.round(loadings.decimals)
    # Only 8% of subjects have a fifth ventricle.
    measures["5th-Ventricle"] *= rng.random(n) < 0.08

    ability = (
        0.19 * head_size
        + 0.13 * get_latent_factor("area")
        + 0.11 * get_latent_factor("Temporal Lobe", "area")
        + 0.08 * get_latent_factor("Hippocampus", "volume")
        - 0.07 * brain_age
        + 0.95 * get_latent_factor("ability")
    )
    subject_columns = {
        "participant_id": [f"SIMULATED-{i:05}" for i in range(1, n + 1)],
        "age": age.round(1),
        "sex": np.where(is_male, "male", "female"),
        "icv": (1.54e6 * np.exp(0.095 * head_size + 0.025 * get_latent_factor("skull"))).round(),
        "intelligence": (6.6 + 2.05 * ability).round().clip(0, 13).astype(np.int64),
    }
    return pd.DataFrame(subject_columns | measures)


def _list_measures() -> Iterator[_Measure]:
    for region, (area, thickness, thickness_slope) in _CORTICAL_REGIONS.items():
        yield _Measure(
            f"{{hemisphere}}_{region}_area", "area", area, 0.36 * area**-0.13, 0.04 + thickness_slope / 5
        )
        yield _Measure(
            f"{{hemisphere}}_{region}_thickness", "thickness", thickness, 0.35 * area**-0.22, thickness_slope
        )
    for name, (volume, log_sd, volume_slope, intensity, intensity_slope) in _STRUCTURES.items():
        yield _Measure(name, "ventricle" if "Vent" in name else "volume", volume, log_sd, volume_slope)
        if intensity:
            yield _Measure(f"{name}_intensity", "intensity", intensity, 0.035, intensity_slope)


def _compute_age_decline(brain_age: FloatArray, measure_type: str, is_male: np.ndarray) -> FloatArray:
    """Return the decline at `brain_age`. It accelerates with age, earlier in males; intensity saturates."""
    if measure_type == "intensity":
        return 1.3 * np.tanh(brain_age)
    late_life_decline = np.logaddexp(0, 3 * (brain_age - 0.5 + 0.4 * is_male)) / 3
    return (
        (0.7 * brain_age + 0.4 * late_life_decline)
        if measure_type == "thickness"
        else (0.45 * brain_age + late_life_decline)
    )

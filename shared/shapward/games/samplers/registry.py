"""The conditional samplers, by the value of the `approach` option.

The options import this module, so it must not import numpy: an entry names its factory as a string.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Approach:
    factory: str
    """`module:class` of a `SamplerFactory`, which creates the sampler and estimates its cost."""
    description: str
    """The text that follows "... were drawn given the known ones, using" in the report."""


_GAUSSIAN_MODULE = "shapward.games.samplers.gaussian_factories"

APPROACHES = {
    "gaussian": Approach(
        f"{_GAUSSIAN_MODULE}:GaussianFactory", "a multivariate Gaussian model (Aas et al., 2021)"
    ),
    "discrete-copula": Approach(
        f"{_GAUSSIAN_MODULE}:DiscreteCopulaFactory",
        "a Gaussian copula (Aas et al., 2021), with flags and codes copied from similar rows",
    ),
    "copula": Approach(f"{_GAUSSIAN_MODULE}:CopulaFactory", "a Gaussian copula (Aas et al., 2021)"),
    "empirical": Approach(
        f"{_GAUSSIAN_MODULE}:EmpiricalFactory", "kernel-weighted neighbours (Aas et al., 2021)"
    ),
    "combined": Approach(
        f"{_GAUSSIAN_MODULE}:CombinedFactory",
        "kernel-weighted neighbours where few are known, and a Gaussian model or copula otherwise "
        "(Aas et al., 2021)",
    ),
    "mixture": Approach("shapward.games.samplers.mixture_factory:MixtureFactory", "a Bayesian mixture model"),
}
"""In order of preference: `auto` keeps its first candidate unless a later one fits clearly better."""

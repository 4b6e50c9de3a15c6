"""Synthetic populations with exact conditional distributions, and their true conditional Shapley values.

A distribution's `create_sampler(rows)` returns `draw(known, columns, draw_count, noise)`. `known` is a
Boolean mask of the conditioning columns and `columns` holds indices outside it. The result has shape
(rows, draw_count, columns). Categories are integer codes and missing values are NaN.
"""

import zlib
from dataclasses import dataclass, field
from math import comb

import numpy as np
import pandas as pd
import xgboost
from scipy import linalg, special

PLAYER_COUNT = 8
MAX_MODEL_FEATURES = 16
EXPLAINED_ROW_COUNT = 30
TRAINING_ROW_COUNT = 4000
RARE_CATEGORY = 3
# Makes singular covariances (derived columns, category codes) factorizable.
JITTER = 1e-10
# Draws per replicate, by min(size, players - size): extreme sizes have the largest Shapley weights.
DRAW_COUNTS = (1024, 512, 128, 48, 48)


class IndependentNoise:
    """Independent variates of shape (rows, draws, ...)."""

    def __init__(self, rng):
        self.rng = rng

    def draw_uniform(self, shape):
        return self.rng.random(shape)

    def draw_normal(self, shape):
        return self.rng.standard_normal(shape)


class BalancedNoise(IndependentNoise):
    """Stratified uniform and antithetic normal variates along axis 1, whose length must be even."""

    def draw_uniform(self, shape):
        strata = np.indices(shape, sparse=True)[1]
        return self.rng.permuted((strata + self.rng.random(shape)) / shape[1], axis=1)

    def draw_normal(self, shape):
        half = self.rng.standard_normal((shape[0], shape[1] // 2, *shape[2:]))
        return np.concatenate([half, -half], axis=1)


def draw_states(log_weights, draw_count, noise):
    """Draw state indices of shape (rows, draw_count) from unnormalized (rows, states) log weights."""
    cumulative = special.softmax(log_weights, axis=1).cumsum(axis=1)[:, :-1]
    uniforms = noise.draw_uniform((len(log_weights), draw_count))
    return np.array([np.searchsorted(*pair) for pair in zip(cumulative, uniforms, strict=True)])


class GaussianMixture:
    """`covariances` has one shared matrix or one per component. `log_columns` are log-normal."""

    def __init__(self, weights, means, covariances, log_columns=()):
        self.weights, self.means, self.covariances = map(np.asarray, (weights, means, covariances))
        self.feature_count = self.means.shape[1]
        self.is_log = np.isin(np.arange(self.feature_count), log_columns)
        self.is_code = self.covariances[0].diagonal() == 0

    def create_sampler(self, rows):
        rows = rows.copy()
        rows[:, self.is_log] = np.log(rows[:, self.is_log])
        patterns, pattern_indices = np.unique(~np.isnan(rows), axis=0, return_inverse=True)

        def draw(known, columns, draw_count, noise):
            draws = np.empty((len(rows), draw_count, len(columns)))
            for index, observed in enumerate(patterns):
                selected = pattern_indices == index
                draws[selected] = self._draw(rows[selected], known & observed, columns, draw_count, noise)
            draws[..., self.is_log[columns]] = np.exp(draws[..., self.is_log[columns]])
            draws[..., self.is_code[columns]] = np.rint(draws[..., self.is_code[columns]])
            return draws

        return draw

    def _draw(self, rows, known, columns, draw_count, noise):
        log_weights, means, roots = [], [], []
        mean_blocks = np.split(self.means, len(self.covariances))
        for block, covariance in zip(mean_blocks, self.covariances, strict=True):
            factor = np.linalg.cholesky(covariance[known][:, known] + JITTER * np.eye(known.sum()))
            stacked = np.vstack([rows, block, covariance[columns]])[:, known]
            whitened = linalg.solve_triangular(factor, stacked.T, lower=True, check_finite=False).T
            whitened_rows, whitened_means, gain = np.split(whitened, [len(rows), len(rows) + len(block)])
            residuals = whitened_rows[:, None] - whitened_means
            log_weights.append(-0.5 * (residuals**2).sum(axis=2) - np.log(factor.diagonal()).sum())
            means.append(block[:, columns] + residuals @ gain.T)
            eigenvalues, eigenvectors = np.linalg.eigh(covariance[columns][:, columns] - gain @ gain.T)
            roots.append((eigenvectors * np.sqrt(eigenvalues.clip(0))).T)
        states = draw_states(np.hstack(log_weights) + np.log(self.weights), draw_count, noise)
        draws = np.concatenate(means, axis=1)[np.arange(len(rows))[:, None], states]
        normal_draws = noise.draw_normal(draws.shape)
        if len(roots) == 1:
            return draws + normal_draws @ roots[0]
        for state, root in enumerate(roots):
            draws[states == state] += normal_draws[states == state] @ root
        return draws


class Burr:
    """Given a Gamma(`shape`) frailty t, the columns are independent with survival exp(-t rate x^power)."""

    def __init__(self, shape, rates, powers):
        self.shape, self.rates, self.powers = shape, rates, powers
        self.feature_count = len(rates)

    def create_sampler(self, rows):
        hazards = self.rates * rows**self.powers

        def draw(known, columns, draw_count, noise):
            gammas = noise.rng.gamma(self.shape + known.sum(), size=(len(rows), draw_count))
            frailties = gammas / (1 + hazards[:, known].sum(axis=1, keepdims=True))
            exponentials = -special.log_ndtr(noise.draw_normal((len(rows), draw_count, len(columns))))
            return (exponentials / frailties[..., None] / self.rates[columns]) ** (1 / self.powers[columns])

        return draw


@dataclass
class Continuous:
    """A normal column with one mean per latent state. Subclasses observe a function of it."""

    means: np.ndarray
    scale: float
    width = 1

    def compute_log_likelihood(self, values):
        return -0.5 * ((values - self.means) / self.scale) ** 2

    def draw_values(self, states, noise):
        return (self.means[states] + self.scale * noise.draw_normal(states.shape))[..., None]


class ZeroInflated(Continuous):
    """expm1(max(y, 0)) of the normal variable y."""

    def compute_log_likelihood(self, values):
        positive = super().compute_log_likelihood(np.log1p(values))
        return np.where(values == 0, special.log_ndtr(-self.means / self.scale), positive)

    def draw_values(self, states, noise):
        return np.expm1(super().draw_values(states, noise).clip(0))


@dataclass
class Ordinal(Continuous):
    """The number of `thresholds` below the normal variable."""

    thresholds: np.ndarray

    def compute_log_likelihood(self, values):
        edges = np.r_[-np.inf, self.thresholds, np.inf]
        lower, upper = ((edges[values.astype(int) + offset] - self.means) / self.scale for offset in (0, 1))
        return np.log((special.ndtr(upper) - special.ndtr(lower)).clip(1e-300))

    def draw_values(self, states, noise):
        return np.searchsorted(self.thresholds, super().draw_values(states, noise))


class Categorical:
    """(states, categories) `probabilities`, observed as one code column or as one-hot columns."""

    def __init__(self, probabilities, one_hot=False):
        self.probabilities = probabilities
        category_count = probabilities.shape[1]
        self.encoding = np.eye(category_count) if one_hot else np.arange(category_count)[:, None]
        self.width = self.encoding.shape[1]

    def compute_log_likelihood(self, values):
        """NaN marks the one-hot columns that are not conditioned on."""
        matches = ((values[:, None] == self.encoding) | np.isnan(values[:, None])).all(axis=2)
        return np.log(matches @ self.probabilities.T)

    def draw_values(self, states, noise, values=np.nan):
        """Draw among the categories that match the non-NaN entries of `values`."""
        values = np.broadcast_to(values, (len(states), self.width))[:, None]
        matches = ((values == self.encoding) | np.isnan(values)).all(axis=2)
        cumulative = (self.probabilities[states] * matches[:, None]).cumsum(axis=2)
        uniforms = noise.draw_uniform(states.shape)[..., None] * cumulative[..., -1:]
        return self.encoding[(uniforms > cumulative).sum(axis=2)]


class LatentGrid:
    """Variables that are independent given a discrete latent state. Conditioning rows must be complete."""

    def __init__(self, log_prior, variables):
        self.log_prior, self.variables = log_prior, variables
        self.starts = np.cumsum([0, *(variable.width for variable in variables)])
        self.feature_count = self.starts[-1]

    def create_sampler(self, rows):
        cached_likelihoods = {}

        def draw(known, columns, draw_count, noise):
            masked = np.where(known, rows, np.nan)
            spans = [slice(*pair) for pair in zip(self.starts[:-1], self.starts[1:], strict=True)]
            log_weights = np.tile(self.log_prior, (len(rows), 1))
            for variable, span in zip(self.variables, spans, strict=True):
                if known[span].any():
                    key = span.start, known[span].tobytes()
                    if key not in cached_likelihoods:
                        cached_likelihoods[key] = variable.compute_log_likelihood(masked[:, span])
                    log_weights += cached_likelihoods[key]
            states = draw_states(log_weights, draw_count, noise)
            draws = np.empty((len(rows), draw_count, len(columns)))
            for variable, span in zip(self.variables, spans, strict=True):
                selected = (span.start <= columns) & (columns < span.stop)
                if selected.any():
                    constraint = {"values": masked[:, span]} if variable.width > 1 else {}
                    values = variable.draw_values(states, noise, **constraint)
                    draws[..., selected] = values[..., columns[selected] - span.start]
            return draws

        return draw


class IndependentBlocks:
    """The columns of independent distributions, concatenated."""

    def __init__(self, blocks):
        self.blocks = blocks
        self.starts = np.cumsum([0, *(block.feature_count for block in blocks)])
        self.feature_count = self.starts[-1]

    def create_sampler(self, rows):
        spans = [slice(*pair) for pair in zip(self.starts[:-1], self.starts[1:], strict=True)]
        samplers = [block.create_sampler(rows[:, s]) for block, s in zip(self.blocks, spans, strict=True)]

        def draw(known, columns, draw_count, noise):
            draws = np.empty((len(rows), draw_count, len(columns)))
            for sampler, span in zip(samplers, spans, strict=True):
                selected = (span.start <= columns) & (columns < span.stop)
                if selected.any():
                    draws[..., selected] = sampler(
                        known[span], columns[selected] - span.start, draw_count, noise
                    )
            return draws

        return draw


class MissingValues:
    """Masks a Gaussian mixture completely at random: by column at `rates`, and by panel at `panel_rate`.

    Missingness is conditioned on: a known NaN in a panel raises the probability that all of it is missing.
    """

    def __init__(self, mixture, rates, panels, panel_rate):
        self.mixture, self.rates, self.panels, self.panel_rate = mixture, rates, panels, panel_rate
        self.feature_count = mixture.feature_count

    def create_sampler(self, rows):
        draw_complete = self.mixture.create_sampler(rows)

        def draw(known, columns, draw_count, noise):
            draws = draw_complete(known, columns, draw_count, noise)
            missing = noise.draw_uniform(draws.shape) < self.rates[columns]
            for panel in self.panels:
                evidence = panel[known[panel]]
                marginal = self.panel_rate + (1 - self.panel_rate) * self.rates[evidence].prod()
                posterior = np.isnan(rows[:, evidence]).all(axis=1) * self.panel_rate / marginal
                panel_missing = noise.draw_uniform(draws.shape[:2]) < posterior[:, None]
                missing |= panel_missing[..., None] & np.isin(columns, panel)
            return np.where(missing, np.nan, draws)

        return draw


@dataclass
class Population:
    """A distribution with column metadata. `category_counts` maps categorical column indices to counts."""

    distribution: object
    category_counts: dict = field(default_factory=dict)
    interleave_groups: bool = False

    @property
    def feature_count(self):
        return int(self.distribution.feature_count)

    @property
    def feature_names(self):
        return [f"x{index}" for index in range(self.feature_count)]

    @property
    def player_indices(self):
        """The player of each column."""
        indices = np.arange(self.feature_count)
        if self.interleave_groups:
            return indices % PLAYER_COUNT
        return indices * PLAYER_COUNT // self.feature_count

    @property
    def groups(self):
        names = np.array(self.feature_names)
        prefix = "x" if self.feature_count == PLAYER_COUNT else "group"
        return {f"{prefix}{i}": names[self.player_indices == i].tolist() for i in range(PLAYER_COUNT)}

    def draw_rows(self, row_count, rng):
        """Draw independent rows as an array."""
        draw = self.distribution.create_sampler(np.ones((1, self.feature_count)))
        known = np.zeros(self.feature_count, bool)
        return draw(known, np.arange(self.feature_count), row_count, IndependentNoise(rng))[0]

    def to_frame(self, rows):
        frame = pd.DataFrame(rows, columns=self.feature_names)
        for index, count in self.category_counts.items():
            categories = [f"c{code:02}" for code in range(count)]
            frame[f"x{index}"] = pd.Categorical.from_codes(rows[:, index].astype(int), categories)
        return frame


def create_correlation(feature_count, rng):
    """Two factors plus autoregressive correlation between adjacent columns."""
    loadings = rng.normal(0, 0.7, (feature_count, 2))
    covariance = loadings @ loadings.T + 0.7 * linalg.toeplitz(0.6 ** np.arange(feature_count))
    return covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))


def create_grid(factor_count, point_count=48):
    """Return standard normal factors on a grid, shape (states, factor_count), and their log prior."""
    axes = np.meshgrid(*[np.linspace(-3, 3, point_count)] * factor_count)
    factors = np.stack([axis.ravel() for axis in axes], axis=1)
    return factors, -0.5 * (factors**2).sum(axis=1)


def draw_projection(factors, rng):
    direction = rng.normal(size=factors.shape[1])
    return factors @ direction / np.linalg.norm(direction)


def draw_probabilities(factors, category_count, rng):
    return special.softmax(factors @ rng.normal(0, 1.5, (factors.shape[1], category_count)), axis=1)


def create_gaussian(feature_count, rng):
    covariance = create_correlation(feature_count, rng)
    return Population(GaussianMixture([1.0], np.zeros((1, feature_count)), [covariance]))


def create_subpopulations(feature_count, rng):
    scales = rng.uniform(0.5, 1.2, (3, feature_count))
    covariances = [create_correlation(feature_count, rng) * np.outer(scale, scale) for scale in scales]
    return Population(GaussianMixture([0.5, 0.3, 0.2], rng.normal(0, 1.3, (3, feature_count)), covariances))


def create_curved(feature_count, rng):
    factors, log_prior = create_grid(2)
    functions = (
        lambda a, b: a,
        lambda a, b: 0.7 * a**2,
        lambda a, b: 1.4 * np.sin(1.5 * a),
        lambda a, b: a * b,
        lambda a, b: 1.3 * np.tanh(2 * a),
        lambda a, b: 1.5 * np.abs(a) + 0.3 * b,
    )
    variables = []
    for index in range(feature_count):
        means = functions[index % len(functions)](*(draw_projection(factors, rng) for _ in range(2)))
        variables.append(Continuous(means, rng.uniform(0.3, 0.6)))
    return Population(LatentGrid(log_prior, variables))


def create_heavy_tailed(feature_count, rng):
    return Population(Burr(1.5, rng.uniform(0.5, 2, feature_count), rng.uniform(2, 4, feature_count)))


def create_mixed(feature_count, rng):
    factors, log_prior = create_grid(2)
    variables, category_counts = [], {}
    for index in range(feature_count):
        means, scale = draw_projection(factors, rng), rng.uniform(0.4, 0.7)
        match index % 8:
            case 1:
                variables.append(Ordinal(means, scale, np.array([-1.0, -0.2, 0.5, 1.3])))
            case 2 | 6:
                variables.append(Ordinal(means, scale, rng.uniform(-0.8, 0.8, 1)))
            case 3 | 7:
                category_counts[index] = int(rng.integers(3, 7))
                variables.append(Categorical(draw_probabilities(factors, category_counts[index], rng)))
            case 4:
                variables.append(Continuous(np.exp(0.6 * means), scale / 2))
            case _:
                variables.append(Continuous(means, scale))
    return Population(LatentGrid(log_prior, variables), category_counts)


def create_binary_heavy(feature_count, rng):
    """Columns 0 to 2 are a one-hot encoding. Each block has one latent factor."""
    factors, log_prior = create_grid(1)
    blocks = []
    for indices in np.array_split(np.arange(3, feature_count), max(2, round(feature_count**0.5 / 1.4))):
        variables = [] if blocks else [Categorical(draw_probabilities(factors, 3, rng), one_hot=True)]
        for index in indices:
            means, scale = draw_projection(factors, rng), rng.uniform(0.4, 0.9)
            if index % 8 == 7:
                variables.append(Continuous(means, scale))
            else:
                thresholds = np.array([-0.5, 0.4, 1.2]) if index % 4 == 0 else rng.uniform(0, 1.5, 1)
                variables.append(Ordinal(means, scale, thresholds))
        blocks.append(LatentGrid(log_prior, variables))
    return Population(IndependentBlocks(blocks), interleave_groups=True)


def create_missing(feature_count, rng):
    mixture = create_subpopulations(feature_count, rng).distribution
    panels = np.array_split(np.arange(feature_count // 4, 3 * feature_count // 4 + 1), 2)
    rates = rng.uniform(0.1, 0.3, feature_count)
    rates[np.concatenate(panels)] = 0.03
    return Population(MissingValues(mixture, rates, panels, panel_rate=0.25))


def create_zero_inflated(feature_count, rng):
    factors, log_prior = create_grid(2)
    variables = []
    for index in range(feature_count):
        variable_class = Continuous if index % 4 == 3 else ZeroInflated
        means = draw_projection(factors, rng) + rng.uniform(-0.8, 0.4)
        variables.append(variable_class(means, rng.uniform(0.4, 0.7)))
    return Population(LatentGrid(log_prior, variables))


def create_derived(feature_count, rng):
    """Columns 0 to 5 are height, weight, BMI, two parts and their total.

    The last quarter of the columns are rounded to integers, and are independent of the others.
    """
    rounded_count = feature_count // 4
    gaussian_count = feature_count - rounded_count
    # Log height and log weight share a component, which gives them a positive correlation.
    transform = linalg.block_diag([[0.055, 0], [0.08, 0.15]], np.eye(gaussian_count - 4))
    offsets = np.r_[np.log([1.7, 75]), 5, 5, np.zeros(gaussian_count - 6)]
    derivation = linalg.block_diag(
        [[1, 0], [0, 1], [-2, 1]], [[1, 0], [0, 1], [1, 1]], np.eye(gaussian_count - 6)
    )
    loadings = derivation @ transform
    covariance = loadings @ create_correlation(gaussian_count - 2, rng) @ loadings.T
    gaussian = GaussianMixture([1.0], [derivation @ offsets], [covariance], log_columns=(0, 1, 2))
    factors, log_prior = create_grid(1)
    rounded = [
        Ordinal(10 + rng.uniform(1, 3) * factors[:, 0], 1.2, np.arange(24) + 0.5)
        for _ in range(rounded_count)
    ]
    return Population(IndependentBlocks([gaussian, LatentGrid(log_prior, rounded)]), interleave_groups=True)


def create_rare_categories(feature_count, rng):
    """Column 0 has four categories, with `RARE_CATEGORY` at 1% and far off. The last column has 40."""
    continuous_count = feature_count - 2
    coarse_shifts = rng.normal(0, 0.5, (4, continuous_count))
    coarse_shifts[RARE_CATEGORY] = rng.choice([-4.0, 0, 4.0], continuous_count, p=[0.35, 0.3, 0.35])
    fine_shifts = rng.normal(size=(40, continuous_count)) * (np.arange(continuous_count) % 3 != 2)
    coarse, fine = np.divmod(np.arange(4 * 40), 40)
    weights = np.array([0.5, 0.3, 0.19, 0.01])[coarse] * rng.dirichlet(np.full(40, 8.0))[fine]
    means = np.column_stack([coarse, coarse_shifts[coarse] + fine_shifts[fine], fine])
    covariance = np.pad(create_correlation(continuous_count, rng), 1)
    return Population(GaussianMixture(weights, means, [covariance]), {0: 4, feature_count - 1: 40})


KINDS = {
    "gaussian": create_gaussian,
    "subpopulations": create_subpopulations,
    "curved": create_curved,
    "heavy-tailed": create_heavy_tailed,
    "mixed": create_mixed,
    "binary-heavy": create_binary_heavy,
    "missing": create_missing,
    "zero-inflated": create_zero_inflated,
    "derived": create_derived,
    "rare-levels": create_rare_categories,
}


def select_model_columns(population, rng):
    """The first three and the last column, filled up at random to an equal count per player."""
    priorities = rng.random(population.feature_count)
    priorities[[0, 1, 2, -1]] = -1
    ranked = np.argsort(priorities, kind="stable")
    count = MAX_MODEL_FEATURES // PLAYER_COUNT
    players = population.player_indices[ranked]
    return np.sort(np.concatenate([ranked[players == player][:count] for player in range(PLAYER_COUNT)]))


def fit_model(population, columns, rng):
    """Fit XGBoost to main effects and interactions of `columns`. It splits on no other column."""
    rows = population.draw_rows(TRAINING_ROW_COUNT, rng)
    scores = rows[:, columns]
    scores = np.nan_to_num((scores - np.nanmean(scores, axis=0)) / np.nanstd(scores, axis=0)).clip(-3, 3)
    for position, column in enumerate(columns):
        if column in population.category_counts:
            effects = rng.normal(size=population.category_counts[column])
            scores[:, position] = effects[rows[:, column].astype(int)]
    target = (scores + 0.5 * np.sin(2 * scores)) @ rng.uniform(-1, 1, len(columns))
    for first, second in rng.permutation(len(columns)).reshape(-1, 2):
        target += rng.choice([-1, 1]) * scores[:, first] * np.tanh(2 * scores[:, second])
    rows[:, np.setdiff1d(np.arange(population.feature_count), columns)] = 0
    matrix = xgboost.DMatrix(
        population.to_frame(rows), target + rng.normal(0, 0.5, len(rows)), enable_categorical=True
    )
    return xgboost.train({"max_depth": 4, "eta": 0.1, "seed": 0, "nthread": 1}, matrix, 100)


def compute_true_values(population, predict, rows, columns, rng):
    """Return Shapley values over all coalitions, and their RMS Monte Carlo error over the RMS value.

    `predict` maps an array of full-width rows to predictions and depends on `columns` only.
    """
    draw = population.distribution.create_sampler(rows)
    noise, player_indices = BalancedNoise(rng), population.player_indices
    replicates = np.zeros((2, len(rows), PLAYER_COUNT))
    for coalition in range(2**PLAYER_COUNT):
        members = (coalition >> np.arange(PLAYER_COUNT)) & 1 == 1
        size, known = members.sum(), members[player_indices]
        unknown = columns[~known[columns]]
        draw_count = DRAW_COUNTS[min(size, PLAYER_COUNT - size)] if len(unknown) else 1
        # A player's coefficient is the Shapley weight of the coalition without it, with sign by membership.
        weights = [1 / (PLAYER_COUNT * comb(PLAYER_COUNT - 1, size - int(member))) for member in members]
        inputs = np.repeat(rows.astype(np.float32)[:, None], draw_count, axis=1)
        for replicate in replicates:
            if len(unknown):
                inputs[..., unknown] = draw(known, unknown, draw_count, noise)
            predictions = predict(inputs.reshape(-1, population.feature_count)).reshape(len(rows), -1)
            means = predictions.mean(axis=None if size == 0 else 1, dtype=float)
            replicate += np.outer(means, np.where(members, 1, -1) * weights)
    values = replicates.mean(axis=0)
    return values, float(np.linalg.norm(replicates[0] - values) / np.linalg.norm(values))


@dataclass
class Case:
    """A population, a model, explained rows and their true values, for any background size."""

    population: Population
    model: xgboost.Booster
    data: pd.DataFrame
    expected: pd.DataFrame
    relative_noise: float
    background_seed: int

    def draw_background(self, row_count):
        rng = np.random.default_rng([self.background_seed, row_count])
        return self.population.to_frame(self.population.draw_rows(row_count, rng))


def create_case(kind, feature_count, seed=0):
    """Create the case of a key of `KINDS`. `feature_count` must be at least `PLAYER_COUNT`."""
    rng = np.random.default_rng([zlib.crc32(kind.encode()), feature_count, seed])
    population = KINDS[kind](feature_count, rng)
    columns = select_model_columns(population, rng)
    model = fit_model(population, columns, rng)
    rows = population.draw_rows(EXPLAINED_ROW_COUNT, rng)
    if kind == "rare-levels":
        candidates, rare_count = population.draw_rows(5000, rng), EXPLAINED_ROW_COUNT // 3
        rows[:rare_count] = candidates[candidates[:, 0] == RARE_CATEGORY][:rare_count]
    values, relative_noise = compute_true_values(population, model.inplace_predict, rows, columns, rng)
    expected = pd.DataFrame(values, columns=list(population.groups))
    return Case(
        population, model, population.to_frame(rows), expected, relative_noise, int(rng.integers(2**32))
    )

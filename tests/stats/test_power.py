"""Compare each power estimate with the rejection rate of simulated studies of the recommended size."""

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.power import TTestPower

from dissonance.report.power import describe_power
from dissonance.stats.accuracy import (
    compute_binomial_p,
    compute_chance_variance,
    compute_difference_variance,
    compute_mcnemar_p,
)
from dissonance.stats.bootstrap import ImageBootstrap, VarianceComponents, compute_influences
from dissonance.stats.power import estimate_correlation_power, estimate_power, infer_interval_variance


def simulate_studies(n_images, n_people, difference, person_sd, count):
    """Estimates of a difference that varies by image, by person and by trial."""
    rng = np.random.default_rng(n_images)
    people = [str(person) for person in range(n_people)] * n_images
    bootstrap = ImageBootstrap(n_images, np.arange(n_images).repeat(n_people), people, 200, seed=0)
    for _ in range(count):
        cells = difference + rng.normal(size=(n_images, 1)) + rng.normal(0, person_sd, n_people)
        cells += rng.normal(0, 0.5, cells.shape)
        jackknife_means = (cells.sum(axis=1, keepdims=True) - cells) / (n_people - 1)
        yield bootstrap.estimate_mean(cells.mean(axis=1), compute_influences(jackknife_means.T).T.ravel())


@pytest.mark.parametrize(("person_sd", "n_tests"), [(0, 1), (0.5, 3)])
def test_recommended_size_gives_80_percent_power(person_sd, n_tests):
    def measure_power(n_images, n_people, difference):
        rejections = simulate_studies(n_images, n_people, difference, person_sd, 300)
        return np.mean([estimate.p < 0.05 / n_tests for estimate in rejections])

    pilots = [estimate.variances for estimate in simulate_studies(30, 8, 0, person_sd, 50)]
    variances = np.mean([(pilot.items, pilot.people) for pilot in pilots], axis=0)
    power_estimate = estimate_power([VarianceComponents(0.35, *variances, 30, 8)], n_tests)
    assert np.isnan(power_estimate.people_needed) == (person_sd == 0)
    assert 0.72 <= measure_power(30, 8, power_estimate.detectable) <= 0.88
    people = int(np.nan_to_num(power_estimate.people_needed, nan=8))
    assert 0.72 <= measure_power(int(power_estimate.items_needed), people, 0.35) <= 0.88


def test_power_without_people_equals_that_of_a_t_test():
    power_estimate = estimate_power([VarianceComponents(-0.2, 1 / 40, 0, 40, 0)])
    assert power_estimate.items_needed == pytest.approx(
        TTestPower().solve_power(0.2, None, 0.05, 0.8), rel=0.03
    )
    assert power_estimate.detectable == pytest.approx(TTestPower().solve_power(None, 40, 0.05, 0.8), rel=0.01)


def test_power_of_an_accuracy_difference():
    items = int(
        estimate_power([compute_difference_variance(np.repeat([1, -1, 0], [12, 6, 42]))]).items_needed
    )
    paired_differences = np.random.default_rng(0).choice([1, -1, 0], (1000, items), p=[0.2, 0.1, 0.7])
    assert (
        0.72 <= np.mean([compute_mcnemar_p(differences) < 0.05 for differences in paired_differences]) <= 0.88
    )


@pytest.mark.parametrize(("accuracy", "chance"), [(0.45, 1 / 3), (0.15, 0.1), (0.62, 0.5)])
def test_power_of_an_accuracy_against_chance(accuracy, chance):
    """The test is one-sided, so the estimate is conservative."""
    items = int(estimate_power([compute_chance_variance(accuracy, 40, chance)]).items_needed)
    right = np.random.default_rng(0).binomial(items, accuracy, 2000)
    assert 0.8 <= np.mean(compute_binomial_p(right, items, chance) < 0.05) <= 0.93


@pytest.mark.parametrize(("r", "n_items", "n_tests"), [(0.3, 16, 3), (-0.6, 8, 1)])
def test_power_of_a_correlation(r, n_items, n_tests):
    def measure_power(r, size):
        x, noise = np.random.default_rng(0).normal(size=(2, 2000, size))
        return np.mean(stats.pearsonr(x, r * x + np.sqrt(1 - r**2) * noise, axis=1).pvalue < 0.05 / n_tests)

    power_estimate = estimate_correlation_power(r, n_items, n_tests)
    assert 0.76 <= measure_power(r, int(power_estimate.items_needed)) <= 0.86
    assert 0.76 <= measure_power(power_estimate.detectable, n_items) <= 0.86


def test_variance_is_recovered_from_an_interval():
    values = np.random.default_rng(0).normal(size=7)
    spread = infer_interval_variance(values.mean(), *stats.ttest_1samp(values, 0).confidence_interval(), 7)
    assert spread.items == pytest.approx(stats.sem(values) ** 2)


def test_detectable_difference_above_the_maximum_is_not_reported():
    small_sample = estimate_power([VarianceComponents(0.5, 0.1, 0, 2, 0)])._asdict()
    assert describe_power(small_sample).startswith("These data are too few to show a difference of any size;")
    assert describe_power(small_sample, maximum=50).startswith(
        "These data could have shown a difference of 4."
    )


def test_a_check_of_the_opposite_sign_needs_infinite_items():
    difference, check = VarianceComponents(0.1, 0.01, 0, 40, 0), VarianceComponents(-0.05, 0.01, 0, 40, 0)
    plain, checked = estimate_power([difference]), estimate_power([difference, check])
    assert checked.detectable == pytest.approx(plain.detectable + 0.15)
    assert describe_power(plain._asdict()).endswith(
        "of 0.29; to show the one observed would take about 320 images."
    )
    assert describe_power(checked._asdict()).endswith("over 100 times as many images.")
    assert not describe_power(estimate_power([VarianceComponents(0.1, 0, 0, 1, 0)])._asdict())

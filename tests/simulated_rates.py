"""Simulated rates, on which the alarm is calibrated and measured."""

from dataclasses import dataclass

import numpy as np

from silent_exit.alarm.detector import FloatArray


@dataclass(frozen=True)
class NoiseModel:
    """Beta-binomial episodes inside groups, and a stationary AR(1) process on the rate's logit."""

    correlation: float = 0.1
    ar1_coefficient: float = 0.5
    ar1_std: float = 0.2
    group_count: int = 16
    group_size: int = 8


def build_ramp(low: float, high: float, *, onset: int, duration: int, step_count: int) -> FloatArray:
    """A rate that is `low` up to step `flat`, then linear in the logit until it is `high`, `over` steps later."""
    logits = np.log([low / (1 - low), high / (1 - high)])
    return 1 / (1 + np.exp(-np.interp(np.arange(step_count), [onset, onset + duration], logits)))


def simulate_rates(true_rates: FloatArray, noise: NoiseModel, run_count: int, rng: np.random.Generator) -> FloatArray:
    """Observed rates, shaped (runs, steps), around the `true_rates`."""
    logit_noise = rng.normal(0, noise.ar1_std, (len(true_rates), run_count))
    for step in range(1, len(true_rates)):
        logit_noise[step] = (
            noise.ar1_coefficient * logit_noise[step - 1] + np.sqrt(1 - noise.ar1_coefficient**2) * logit_noise[step]
        )
    rate = 1 / (1 + (1 - true_rates) / true_rates * np.exp(-logit_noise.T))
    concentration = 1 / noise.correlation - 1
    counts = np.zeros(rate.shape)
    for _ in range(noise.group_count):
        counts += rng.binomial(noise.group_size, rng.beta(rate * concentration, (1 - rate) * concentration))
    return counts / (noise.group_count * noise.group_size)

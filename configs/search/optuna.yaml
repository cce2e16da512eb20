# @package _global_
# Searches the ranges on the command line, such as 'lambda=tag(log,interval(0.01,0.2))'.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: minimize
    n_trials: 30
    n_jobs: -1  # trials at once: as many as the launcher runs side by side
    sampler:
      seed: 0  # a stopped search asks for the same jobs again, and finds them done

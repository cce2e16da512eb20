# @package _global_
k: 31  # with the bias, a row fills two vectors of 16
epochs: 100

solver:
  _target_: mf_torch.solvers.bayes.Bayes
  clip_strays: true
  saved_rank: null
  who_rated_what: true

# @package _global_
# What sgd, autograd and als share.
k: 80
lambda: 0.04

solver:
  clip_strays: true
  factor_prior: 4.0
  bias_prior: 3.0
  lambda_on_biases: false
  standardize: true
  init: normal
  init_std: 0.02

# @package _global_
# The textbook rule, with none of the refinements.
defaults:
  - override /split: per_user
  - override /solver: sgd
  - override /ranker: none

k: 80
gamma: 0.001
lambda: 0.01
epochs: 200

data:
  item_features: []
  user_features: []

solver:
  factor_prior: 0.0
  bias_prior: 0.0
  lambda_on_biases: true
  standardize: false
  clip_strays: false
  schedule: constant
  max_error: null
  group_size: 1

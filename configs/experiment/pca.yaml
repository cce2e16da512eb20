# @package _global_
# The classic recipe for similar movies.
defaults:
  - override /split: none
  - override /solver: svd

k: 50
min_ratings: 0

data:
  item_features: []
  user_features: []

solver:
  clip_strays: false
  fill: zero
  center: items
  item_power: 0.0

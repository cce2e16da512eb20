# @package _global_
k: 10

solver:
  _target_: mf_torch.solvers.svd.Svd
  clip_strays: true
  fill: biases
  center: none
  item_power: 0.5
  bias_prior: 3.0

# @package _global_
defaults:
  - /objective@_global_
  - _self_

# Each loss has its own defaults for what is null here.
k: null
lambda: null

solver:
  _target_: mf_torch.solvers.autograd.Autograd
  loss: null
  negatives: null
  temperature: null
  schedule: linear
  max_error: 6.0
  batch_size: null
  shuffle: true

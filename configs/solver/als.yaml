# @package _global_
defaults:
  - /objective@_global_
  - _self_

epochs: 10

solver:
  _target_: mf_torch.solvers.als.Als
  steps: 3
  exact_up_to: 15

# @package _global_
# k, lambda and unseen_weight are derived from the data, unless they are set.
epochs: 6

solver:
  _target_: mf_torch.solvers.ials.Ials
  clip_strays: true
  unseen_weight: null
  half_life: null
  popularity_discount: 0.15
  steps: 2

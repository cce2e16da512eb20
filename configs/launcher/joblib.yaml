# @package _global_
# A sweep's jobs side by side, which share the cores out among them.
defaults:
  - override /hydra/launcher: joblib

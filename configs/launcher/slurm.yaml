# @package _global_
# One Slurm job for each job of a sweep.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  mode: MULTIRUN  # even one job is submitted, and never trained on the login node
  launcher:
    cpus_per_task: 8
    mem_gb: 16
    timeout_min: 60

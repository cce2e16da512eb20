# docs/training.md describes these keys, and leads to the others.
defaults:
  - _self_
  - data: demo
  - split: random
  - solver: sgd
  - ranker: ials
  - experiment: null
  - launcher: null
  - search: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# The solver gives these their defaults, and leaves null those that it has no use for.
k: null
gamma: null
lambda: null
epochs: null

seed: 0
device: auto
threads: null
metric: null
patience: null
stop_at: null
validate: false
min_ratings: null
checkpoint_seconds: 60
resume: null

data:
  kind: auto
  path: null
  test_path: null
  items_path: null
  users_path: null
  columns: {user: null, item: null, rating: null, count: null, time: null}
  item_columns: {item: null, title: null}
  item_features: auto
  user_features: auto
  missing: null
  detect_strays: true
  url: null
  checksum: null

split:
  seed: 0
  valid_fraction: 0.1
  valid_on: all

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_sweep
    subdir: .  # each job names its own folder, after what was swept
  output_subdir: null  # a run writes .hydra/ itself, once it knows that the folder is free
  job:
    name: train
    chdir: false

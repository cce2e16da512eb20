# The ranking factors that a run of a rating solver also fits. Nulls are derived from the data.
name: ials
k: null
lambda: null
epochs: 6
unseen_weight: null
half_life: null
popularity_discount: 0.15
steps: 2

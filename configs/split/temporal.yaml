name: temporal
test_fraction: 0.1
valid_on: known

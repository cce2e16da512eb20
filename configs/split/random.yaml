name: random
test_fraction: 0.1

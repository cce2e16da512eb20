name: kfold
n: 5
test_fraction: 0.0

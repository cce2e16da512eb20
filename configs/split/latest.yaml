name: latest
n: 10
valid_on: known

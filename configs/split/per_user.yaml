name: per_user
n: 10

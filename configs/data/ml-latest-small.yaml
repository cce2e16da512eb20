name: ml-latest-small
url: https://files.grouplens.org/datasets/movielens/ml-latest-small.zip
checksum: md5:31a303aabbc519bd33d025e44d6c2570

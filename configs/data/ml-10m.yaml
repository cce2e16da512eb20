name: ml-10m
url: https://files.grouplens.org/datasets/movielens/ml-10m.zip
checksum: md5:ce571fd55effeba0271552578f2648bd

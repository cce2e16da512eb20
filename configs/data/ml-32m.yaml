name: ml-32m
url: https://files.grouplens.org/datasets/movielens/ml-32m.zip
checksum: md5:d472be332d4daa821edc399621853b57

name: ml-20m
url: https://files.grouplens.org/datasets/movielens/ml-20m.zip
checksum: md5:cd245b17a1ae2cc31bb14903e1204af3

name: ml-1m
url: https://files.grouplens.org/datasets/movielens/ml-1m.zip
checksum: md5:c4d9eecfca2ab87c1945afe126590906

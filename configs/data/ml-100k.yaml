name: ml-100k
url: https://files.grouplens.org/datasets/movielens/ml-100k.zip
checksum: md5:0e33842e24a9c977be4e0107933c0723

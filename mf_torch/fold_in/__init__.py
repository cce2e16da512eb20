"""Fitting new users and updated rows to a trained model: one class for each model family."""

from mf_torch.fold_in.ials import IalsFoldIn
from mf_torch.fold_in.mean_embedding import MeanEmbeddingFoldIn
from mf_torch.fold_in.ridge import RidgeFoldIn
from mf_torch.fold_in.svd import SvdFoldIn

FOLD_IN_TYPES = (RidgeFoldIn, SvdFoldIn, IalsFoldIn, MeanEmbeddingFoldIn)

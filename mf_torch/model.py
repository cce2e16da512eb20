"""The torch module that holds the weights of every solver."""

from typing import Self

from torch import Tensor, nn


class MatrixFactorization(nn.Module):
    """Biased matrix factorization, in the units of the ratings.

        prediction(u, i) = mean + user_bias[u] + item_bias[i] + user_factors[u] · item_factors[i]

    `u` and `i` are row indices, never ids. The rows of a user or an item with no training rating
    are zero, so its predictions fall back on the mean and the other side's bias.

    Args:
        user_factors: Shape (user_count, k). Like the other tensors, it is wrapped without a copy.
        item_factors: Shape (item_count, k).
        user_bias: Shape (user_count, 1).
        item_bias: Shape (item_count, 1).
        mean: The global mean rating.

    Example:
        >>> module = MatrixFactorization.without_biases(torch.ones(3, 2), torch.ones(4, 2), 1.5)
        >>> module(torch.tensor([0, 2]), torch.tensor([1, 3])).tolist()
        [3.5, 3.5]
    """

    mean: Tensor

    def __init__(
        self,
        user_factors: Tensor,
        item_factors: Tensor,
        user_bias: Tensor,
        item_bias: Tensor,
        mean: float,
    ) -> None:
        super().__init__()
        self.user_factors = _create_embedding(user_factors)
        self.item_factors = _create_embedding(item_factors)
        self.user_bias = _create_embedding(user_bias)
        self.item_bias = _create_embedding(item_bias)
        self.register_buffer("mean", user_factors.new_tensor(mean))

    @classmethod
    def without_biases(cls, user_factors: Tensor, item_factors: Tensor, mean: float) -> Self:
        """Create a module whose biases are initialized to zero.

        Args:
            user_factors: Shape (user_count, k), wrapped without a copy.
            item_factors: Shape (item_count, k), wrapped without a copy.
            mean: The global mean rating.

        Returns:
            The new module.
        """
        user_bias = user_factors.new_zeros(len(user_factors), 1)
        item_bias = item_factors.new_zeros(len(item_factors), 1)
        return cls(user_factors, item_factors, user_bias, item_bias, mean)

    @property
    def k(self) -> int:
        """The number of latent factors."""
        return self.item_factors.embedding_dim

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        """Predict the rating of each user-item pair.

        Args:
            users: User row indices.
            items: Item row indices, one for each of `users`.

        Returns:
            The unclipped prediction for each pair.
        """
        biases = (self.user_bias(users) + self.item_bias(items)).squeeze(-1)
        return self.mean + biases + (self.user_factors(users) * self.item_factors(items)).sum(-1)


def _create_embedding(table: Tensor) -> nn.Embedding:
    return nn.Embedding.from_pretrained(table, freeze=False, sparse=True)

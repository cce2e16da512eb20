"""The interface that solvers, evaluation and top-k queries are written against."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from numpy.typing import NDArray

from mf_torch.arrays import Array
from mf_torch.data.csr import CSRMatrix
from mf_torch.parallel import threads


@dataclass(frozen=True, eq=False)
class Weights:
    """score(u, i) = mean + user_bias[u] + item_bias[i] + users[u] · items[i]"""

    users: Array
    items: Array
    user_bias: Array
    item_bias: Array
    mean: float

    @property
    def k(self) -> int:
        return self.items.shape[1]


class Matrix(Protocol):
    """The part of `CSRMatrix` that a CSR matrix has on every backend."""

    @property
    def row_counts(self) -> Array: ...

    def __len__(self) -> int: ...

    def select_rows(self, rows: Array | slice) -> Self: ...

    def iterate_chunks(self) -> Iterator[tuple[Array, Array, Array]]: ...

    def contains(self, rows: Array, columns: Array) -> Array: ...


class LeastSquaresProblem(NamedTuple):
    """One ridge regression for each row r of `matrix`.

    With a = features[c] and t = value − offsets[c] for each of its n entries, x minimizes

        row_weights[r] Σ column_weights[c] (t − a·x)²
            + Σ_d (penalty[d] + n per_rating[d]) (x[d] − means[r, d])²

    `features` and `means` are padded with zeros. `len(penalty)` is the number of unknowns.
    """

    matrix: Any  # the backend's own kind of `Matrix`
    features: Array
    offsets: Array
    column_weights: Array
    row_weights: Array
    penalty: Array
    per_rating: Array
    means: Array | None  # None is 0


TopK = tuple[Array, Array]  # item indices and scores, a row for each query, in descending order
# From the queries, n, and matrices that have a row of excluded items for each query. Of equal
# scores the lowest item index comes first. A row with under n items ends in indices of −1.
Search = Callable[[Array, int, Sequence[Any]], TopK]


class Backend(ABC):
    """An array namespace, and the operations whose API differs between numpy and torch.

    Callers use only those functions of `xp` that take the same arguments in both libraries.
    """

    xp: Any  # the module numpy or torch
    chunk_floats: ClassVar[int]  # the size of a temporary table in whole-table arithmetic
    device: Any

    def fill_array(self, length: int, value: float) -> Array:
        """Return a float32 vector that repeats `value`."""
        return self.xp.full((length,), value, dtype=self.xp.float32, device=self.device)

    @abstractmethod
    def to_device(self, array: NDArray[Any]) -> Array: ...

    @abstractmethod
    def to_host(self, array: Array) -> NDArray[Any]: ...

    @abstractmethod
    def to_matrix(self, matrix: CSRMatrix, *, with_values: bool = True) -> Matrix:
        """Return `matrix` on the device. If not `with_values`, only the indices may be read."""

    @abstractmethod
    def transpose(self, matrix: Any) -> Matrix: ...

    @abstractmethod
    def compute_gram(self, table: Array, rows: Array) -> Array:
        """Return `table[rows].T @ table[rows]` as float64."""

    @abstractmethod
    def rotate_rows(self, table: Array, rows: Array, axes: Array) -> None:
        """Set `table[rows]` to `table[rows] @ axes`."""

    @abstractmethod
    def compute_row_dots(self, first: Array, second: Array) -> Array:
        """Return the dot product of each row of `first` with the same row of `second`."""

    @abstractmethod
    def compute_normal_products(
        self, problem: LeastSquaresProblem, rows: slice, vectors: Array, *, with_targets: bool
    ) -> Array:
        """Return Σ weight (a·v − t) a for each row in `rows` and its v. t is 0 without targets."""

    @abstractmethod
    def predict_pairs(self, factors: Weights, users: Array, items: Array) -> Array:
        """Return the score of each pair. An index outside its table, such as −1, adds nothing."""

    @abstractmethod
    def create_search(self, factors: Weights, penalty: Array, query_count: int) -> Search:
        """Return an exact top-k search of `query · item + item_bias + penalty`.

        `query_count` is the number of queries that it will get in all.
        """

    def search_in_batches(
        self,
        search: Search,
        batch_size: int,
        queries: Array,
        n: int,
        excluded: Sequence[Matrix],
        *,
        on_threads: bool = False,
    ) -> TopK:
        """Call `search` on `batch_size` queries at a time, which bounds its memory."""

        def search_batch(start: int) -> TopK:
            batch = slice(start, start + batch_size)
            return search(queries[batch], n, [matrix.select_rows(batch) for matrix in excluded])

        if len(queries) <= batch_size:
            return search(queries, n, excluded)
        starts = range(0, len(queries), batch_size)
        results = (
            threads.map_parallel(search_batch, starts) if on_threads else map(search_batch, starts)
        )
        items, scores = zip(*results, strict=True)
        return self.xp.concatenate(items), self.xp.concatenate(scores)

"""New attributes in an update, and cold-start factors for unrated users and items."""

import logging
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from mf_torch.data.entities import EntityType
from mf_torch.inference.cold_start import add_cold_start_rows
from mf_torch.inference.saved_model import Model
from mf_torch.preprocessing.attributes import extract_titles, merge_attributes
from mf_torch.preprocessing.features import Features
from mf_torch.scoring.factors import Factors
from mf_torch.updates.checks import check_spelling

logger = logging.getLogger(__name__)


def apply_attributes(
    model: Model,
    entity_type: EntityType,
    new_table: pa.RecordBatch | None,
    interaction_ids: pa.Array,
) -> tuple[Model, Features]:
    """Merge `new_table` into the attributes. Its ids and `interaction_ids` get cold-start rows."""
    old_table = model.get_attributes(entity_type)
    table = old_table if new_table is None else merge_attributes(old_table, new_table)
    # A model of format 1 has titles, but they were never features.
    uses_features = new_table is not None or getattr(model, f"{entity_type}_attributes") is not None
    feature_columns = (
        model.get_data_setting(f"{entity_type}_features", "auto") if uses_features else []
    )
    features = Features.from_table(
        table, feature_columns if len(table) else [], of_users=entity_type == "user"
    )
    if new_table is None:
        return add_cold_start_rows(model, entity_type, features, among=interaction_ids), features

    check_spelling(model, entity_type, new_table["id"], f"The {entity_type}s' table")
    for line in features.describe(entity_type, table):
        logger.info(line)
    if entity_type == "item":
        model = replace(model, item_attributes=table, titles=extract_titles(table))
    else:
        model = replace(model, user_attributes=features.select_feature_columns(table))
        table = model.get_attributes(entity_type)
    if features:
        model = clear_unrated_rows(
            model, entity_type, _find_changed_ids(old_table, table, features)
        )
    candidate_ids = pa.concat_arrays([new_table["id"], interaction_ids])
    return add_cold_start_rows(model, entity_type, features, among=candidate_ids), features


def clear_unrated_rows(model: Model, entity_type: EntityType, ids: pa.Array) -> Model:
    """Return `model` with zero factors and biases for those of `ids` that have no rating."""
    mask = pc.is_in(model.get_ids(entity_type), ids).to_numpy(zero_copy_only=False)
    mask = mask & (model.get_counts(entity_type) == 0)
    if not mask.any():
        return model

    def clear_rows(factors: Factors) -> Factors:
        table = factors.copy_table(entity_type)
        table[mask] = 0
        return factors.replace_table(entity_type, table)

    ranking = model.ranking and clear_rows(model.ranking)
    return replace(model, fitted=clear_rows(model.factors), ranking=ranking)


def _find_changed_ids(
    before: pa.RecordBatch, after: pa.RecordBatch, features: Features
) -> pa.Array:
    """Return the ids whose features differ, so that a resent catalog changes no factors."""
    before = before.take(pc.index_in(after["id"], before["id"]))
    differs = pa.repeat(False, len(after))
    for name in {*features.encodings, "title"} & {*after.column_names}:
        old_values = before[name].fill_null("") if name in before.column_names else ""
        differs = pc.or_(differs, pc.not_equal(after[name].fill_null(""), old_values))
    return after["id"].filter(differs)

"""The kinds of interaction, and the entity types of a matrix's rows and columns."""

from typing import Literal

Kind = Literal["ratings", "events"]
EntityType = Literal["user", "item"]
ENTITY_TYPES: tuple[EntityType, EntityType] = ("user", "item")
OTHER_ENTITY_TYPE: dict[EntityType, EntityType] = {"user": "item", "item": "user"}

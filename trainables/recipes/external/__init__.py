"""The `external` recipe: a network from an unchanged checkout."""

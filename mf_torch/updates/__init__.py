"""Adding ratings, events and attributes to a trained model without retraining."""

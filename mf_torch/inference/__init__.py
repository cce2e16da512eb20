"""Query support for a trained model: id and title lookup, filters, fold-in and explanations."""

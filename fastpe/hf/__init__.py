"""fastpe inside a transformers model."""

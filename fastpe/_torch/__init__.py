"""Everything that knows PyTorch. Imported only once a tensor has been seen."""

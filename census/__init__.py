"""Observes the rotations in the installed transformers, and writes what fastpe knows of them."""

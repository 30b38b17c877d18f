"""Reading a Hugging Face config as the fields of a `Rotary`."""

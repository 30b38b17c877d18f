"""Reading a Hugging Face config as the fields of a `Rotary`.

A config alone does not define a rotation: families spell their keys differently, and their code
decides the layout. `families` records what each family's code does. `finding` picks the family and
the part of the config that applies, `reading` picks the layer type, and `layers` computes that
layer type's fields.
"""

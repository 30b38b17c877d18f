"""The census, which observes the rotation of every model family in the installed transformers.

`Rotary.from_config` must know things that no config states, such as how a family pairs its channels
and which keys its code reads. There are too many families to track by reading their code, so the
census runs it. `models` builds each model without weights, `attention` finds the apply function
that it calls, and `keys` changes one config key at a time to see what each affects. `fit` then
tries layouts until `from_config` agrees with the model, and `record` collects the results:

    record.of_folder("cohere")["families"]["cohere"]["layout"]  # "interleaved"

`make census` does this for every family, and rewrites `census.json` and docs/models.md. It also
runs `vision`, which lists what `patch` does with the models of diffusers and timm.
"""

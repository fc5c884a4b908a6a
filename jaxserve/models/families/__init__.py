"""One file for each family of models. `registry.py` finds them by listing this folder.

A file has ARCHITECTURES and MODEL_TYPES, the values of config.json that it serves, and `build(config_json)`, which
returns a `ModelSpec`. It may list under OTHER_ARCHITECTURES those of other families that its checkpoints often name.
"""

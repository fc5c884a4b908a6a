"""Tells from a config.json whether a checkpoint is a whole model, or a head that drafts for another model."""

from jaxserve.models.hf_config import ConfigJson

EAGLE3 = "EAGLE-3"
EARLIER_EAGLE = "EAGLE-1 or EAGLE-2"

# Words in the architectures of other heads, and the name of each kind.
_OTHER_HEADS = {
    "peagle": "P-EAGLE",
    "eagle4": "EAGLE-4",
    "medusa": "Medusa",
    "mlpspeculator": "MLP speculator",
    "dflash": "DFlash",
    "dspark": "DSpark",
}


def is_speculators_layout(config_json: ConfigJson) -> bool:
    return "speculators_model_type" in config_json.values


def head_kind(config_json: ConfigJson) -> str | None:
    """Returns the name of the kind of head, or None if the config is that of a whole model.

    The EAGLE authors' heads name the architecture of a whole model. `draft_vocab_size` gives away those of EAGLE-3,
    and only the tensors give away the earlier ones.
    """
    values = config_json.values
    if is_speculators_layout(config_json):
        name = str(values["speculators_model_type"]).lower()
    else:
        name = str(values.get("architectures")).lower()
    for word, kind in _OTHER_HEADS.items():
        if word in name:
            return kind
    if "eagle3" in name:
        return EAGLE3
    if is_speculators_layout(config_json):
        return EARLIER_EAGLE if name == "eagle" else name
    if "draft_vocab_size" in values:
        return EAGLE3
    if "eagle" in name and "forcausallm" in name:
        return EARLIER_EAGLE
    return None

"""Check and load a field student, and say which encoders one can start from."""

from alambique.errors import InputError
from alambique.files import check_format
from alambique.models.resolve import ModelRef
from alambique.runtime import student
from alambique.runtime.plan import Plan
from alambique.runtime.student import FORMAT, FieldStudent

ENCODERS = ("bert", "electra", "distilbert", "roberta", "xlm-roberta", "camembert", "mpnet")


def is_encoder(model: ModelRef) -> bool:
    names = model.config.get("architectures") or ["CausalLM"]
    return model.decides or not any(str(name).endswith(("CausalLM", "LMHeadModel", "Generation")) for name in names)


def is_encoder_for_fields(base: ModelRef) -> bool:
    config = base.config
    plain = config.get("hidden_act", config.get("activation")) == "gelu" and not config.get("is_decoder")
    same_width = config.get("embedding_size", config.get("hidden_size")) == config.get("hidden_size")
    return config.get("model_type") in ENCODERS and plain and same_width and not (base.is_adapter or base.decides)


def stored_plan(model: ModelRef) -> Plan:
    if not model.reads_fields:
        raise InputError(f"{model.name} is not a field student.")
    check_format(model.config["student"].get("format"), FORMAT, f"{model.name}: config.json")
    return Plan.of(model.config["student"]["plan"])


def load_student(model: ModelRef) -> FieldStudent:
    stored_plan(model)
    try:
        return student.load(model.fetch())
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        raise InputError(
            f"{model.name} cannot be loaded ({error!s:.200}). Check it with `alambique verify`."
        ) from error

"""Define the types of a recipe's values, and the strict section that holds them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from alambique.config.filters import parse_filter

COLUMN_JOINER = " + "


def whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value  # 2e10


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def joined_columns(names: Any) -> Any:
    """Return a list of columns as the one name, `A + B`, under which the readers join them."""
    several = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return COLUMN_JOINER.join(dict.fromkeys(names)) if several else names


def checked_filter(text: str) -> str:
    parse_filter(text)
    return text


Whole = Annotated[int, BeforeValidator(whole), Field(ge=0, le=10**15)]
Count = Annotated[Whole, Field(ge=1)]
Size = Annotated[int, BeforeValidator(whole), Field(ge=1, le=1 << 20)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1, max_length=4096)]
Texts = Annotated[list[Text], BeforeValidator(listed), Field(min_length=1)]
Name = Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]
Frozen = Literal["exact", "int8"]
Role = Literal[
    "text", "label", "prompt", "completion", "system", "context", "question", "options", "answer", "messages"
]
Columns = dict[Role, Annotated[Text, BeforeValidator(joined_columns)]]  # Each role maps to the column that fills it.
Blank = Literal["auto", "none", "unanswered"]  # It says what a blank answer means.


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

"""The recipe schema. Its defaults never change: stored recipes rely on them. Tuning goes in the built-in recipes."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from alambique.config.exams import Gate
from alambique.config.values import (
    Blank,
    Columns,
    Count,
    Frozen,
    Name,
    Positive,
    Section,
    Share,
    Size,
    Text,
    Texts,
    Weight,
    Whole,
    checked_filter,
    listed,
)

FORMAT = 1
SHAPE_KEYS = ("hidden", "layers", "heads", "kv_heads", "head_dim", "ffn", "init", "init_std", "rope_theta")
OWN_BASE = "base"  # as a gate's `against`: the model that the run starts from


class Model(Section):
    base: Text | None = None
    hidden: Size | None = None
    layers: Annotated[Size, Field(le=1024)] | None = None
    heads: Size | None = None
    kv_heads: Size | None = None
    head_dim: Size | None = None
    ffn: Size | None = None
    init: Literal["random", "bigrams", "copying"] | None = None
    init_std: Positive | None = None
    rope_theta: Positive | None = None

    @model_validator(mode="after")
    def _base_or_shape(self) -> Self:
        if self.base:
            if given := [key for key in SHAPE_KEYS if getattr(self, key)]:
                raise ValueError(f"a base has its own shape. Remove model.base or model.{given[0]}")
            return self
        if not self.model_fields_set:
            return self  # Only a field student can do without both, which the recipe checks.
        if not (self.hidden and self.layers and self.heads):
            raise ValueError("give a base, or a shape with at least hidden, layers and heads")
        if not self.head_dim and self.hidden % self.heads:
            raise ValueError(f"hidden ({self.hidden}) does not divide by heads ({self.heads}). Set model.head_dim")
        self.kv_heads = self.kv_heads or self.heads
        self.head_dim = self.head_dim or self.hidden // self.heads
        self.ffn = self.ffn or 32 * -(-self.hidden // 12)  # 8/3 of hidden, in whole Q8_0 blocks
        self.init_std = self.init_std or 0.02
        self.rope_theta = self.rope_theta or 10_000.0
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.head_dim % 2:
            raise ValueError(f"head_dim ({self.head_dim}) must be even, since RoPE turns pairs")
        return self


class Tokenizer(Section):
    source: Text | None = None
    vocab_size: Annotated[Size, Field(ge=257)] = 4096
    chat: bool = False
    task: bool = False


class Source(Section):
    name: Name = "corpus"
    path: Texts
    weight: Weight | None = None
    field: Text | None = None
    where: Annotated[Text, AfterValidator(checked_filter)] | None = None
    valid: Text | None = None


class Stage(Section):
    start: Annotated[float, Field(gt=0, lt=1)]
    weights: dict[str, Weight]


class Data(Section):
    context: Annotated[Size, Field(ge=2)] = 512
    field: Text | None = None
    columns: Columns | None = None
    blank: Blank = "auto"
    join_labels: bool = True
    one_answer: bool = False
    min_chars: Whole = 0
    pack: bool = False
    swap: Share = 0.0
    watch: Texts | None = None
    valid: Text | None = None
    valid_tokens: Annotated[Count, Field(le=10**7)] = 100_000
    name: Text | None = None
    version: Text | None = None
    sources: Annotated[list[Source], Field(max_length=256)] = []
    stages: list[Stage] = []

    @model_validator(mode="after")
    def _mixture(self) -> Self:
        names = [source.name for source in self.sources]
        if len(set(names)) < len(names):
            raise ValueError("two sources have the same name. Give each its own")
        weights = [source.weight for source in self.sources if source.weight is not None]
        if weights and (len(weights) < len(names) or not sum(weights)):
            raise ValueError("give a weight to every source, not all zero, or to none (which mixes them by size)")
        for stage in self.stages:
            if unknown := stage.weights.keys() - set(names):
                raise ValueError(f"a stage weighs {min(unknown)!r}, but the sources are: {', '.join(names) or 'none'}")
            if not sum(stage.weights.values()):
                raise ValueError("a stage needs a weight above zero")
        starts = [stage.start for stage in self.stages]
        if starts != sorted(set(starts)):
            raise ValueError("each stage must start after the one before it")
        return self


class Train(Section):
    objective: Literal["lm", "decision", "fields"] = "lm"
    batch: Size = 8
    micro_batch: Size | None = None
    seed: Whole = 0
    valid_steps: Count | None = None
    checkpoint_steps: Count | None = None
    checkpoint_minutes: Positive = 5.0
    keep: Literal["last", "best"] | None = None
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    int16: bool | Literal["auto"] = False  # A new run that leaves it out gets "auto".
    recompute: bool | Literal["auto"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    quantize: Literal["q4_0", "q8_0"] | None = None
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(listed)] | None = None


class Budget(Section):
    steps: Count | None = None
    tokens: Count | None = None
    minutes: Annotated[Positive, Field(le=10**7)] | None = None


class Optimizer(Section):
    name: Literal["muon", "adamw"] | None = None
    muon_lr: Positive | None = None
    adamw_lr: Positive | None = None
    adamw_epsilon: Positive = 1e-8
    normalize: bool = False
    weight_decay: Weight = 0.01
    clip: Positive = 1.0


class Schedule(Section):
    name: Literal["wsd", "constant", "linear", "cosine"] = "wsd"
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.02
    cooldown: Share = 0.25

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.name == "wsd" and self.warmup + self.cooldown > 1:
            raise ValueError("warmup and cooldown are shares of the run, and together exceed 1")
        return self


class Distill(Section):
    teacher: Text | None = None
    ce_weight: Weight = 0.3
    kl_weight: Weight = 0.7
    final_kl_weight: Weight | None = None
    temperature: Positive = 1.0
    cache: bool | Literal["auto"] = False
    frozen: Frozen = "exact"

    @model_validator(mode="after")
    def _something_to_minimise(self) -> Self:
        if not self.ce_weight + self.kl_weight:
            raise ValueError("ce_weight and kl_weight are both zero, which leaves nothing to minimise")
        return self


class Lora(Section):
    rank: Size = 8
    alpha: Positive = 16.0
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.05
    targets: Texts = ["q_proj", "v_proj"]
    frozen: Frozen = "exact"


class Decision(Section):
    attention: Literal["joint", "separate"] = "joint"
    scale: Annotated[Positive, Field(le=1000)] = 20.0


class Fields(Section):
    network: bool = True
    encoder: bool = True  # Without it, model.base is not used, and nothing is downloaded.
    linear_seconds: Weight = 30.0  # With 0 there is no linear part.
    linear_weights: Count = 1_500_000
    curve_seconds: Weight = 0.0  # A linear student that is fitted within these is also fitted on parts of its rows.
    layers: Whole = 6
    vocabulary: Annotated[Size, Field(ge=500)] = 40_000
    embedding: Size | None = None
    features: Count = 100_000
    width: Size = 128
    dropout: Annotated[float, Field(ge=0, lt=0.6)] = 0.2
    batch_words: Size = 500
    rows: Count = 100_000
    unanswered_rows: Whole = 100_000
    swapped_rows: Annotated[Whole, Field(le=10**6)] = 0

    @model_validator(mode="after")
    def _has_a_part(self) -> Self:
        if not (self.network or self.linear_seconds):
            raise ValueError("network is false and linear_seconds is 0, which leaves nothing to fit")
        return self


class Release(Section):
    license: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9._-]{0,63}$")] | None = None
    lowest_version: Annotated[str, Field(pattern=r"^(0|[1-9][0-9]*)(\.(0|[1-9][0-9]*)){2}$")] | None = None


class Recipe(Section):
    format: Literal[1]
    name: Text | None = None
    model: Model = Field(default_factory=Model)
    tokenizer: Tokenizer = Field(default_factory=Tokenizer)
    data: Data = Field(default_factory=Data)
    train: Train = Field(default_factory=Train)
    budget: Budget = Field(default_factory=Budget)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    schedule: Schedule = Field(default_factory=Schedule)
    distill: Distill | None = None
    lora: Lora | None = None
    decision: Decision | None = None
    fields: Fields | None = None
    release: Release = Field(default_factory=Release)
    gates: Annotated[list[Gate], Field(max_length=64)] | None = None

    @property
    def takes_steps(self) -> bool:
        return not self.fields or self.fields.network

    @property
    def repairs_rounding(self) -> bool:
        """Say whether the base is its own teacher, so that a run has only the harm of quantising to undo."""
        return bool(
            self.train.quantize and self.model.base and self.distill and self.distill.teacher == self.model.base
        )

    @model_validator(mode="after")
    def _can_be_quantised(self) -> Self:
        if self.train.quantize and self.lora:
            raise ValueError("train.quantize rounds whole weights, not an adapter. Remove it or [lora]")
        if self.train.quantize and self.train.objective != "lm":
            raise ValueError("train.quantize is for GGUF, and a decision model is released as ONNX. Remove it")
        if self.train.quantize and self.distill:
            self.distill.teacher = self.distill.teacher or self.model.base
        return self

    @model_validator(mode="after")
    def _criteria_can_be_measured(self) -> Self:
        gates = self.gates = self.gates or None
        if gates and len({gate.name for gate in gates}) < len(gates):
            raise ValueError("two gates have the same name. Give each its own")
        if not self.model.base and (self.data.watch or any(gate.against == OWN_BASE for gate in gates or ())):
            key = "data.watch" if self.data.watch else f'a gate with against = "{OWN_BASE}"'
            raise ValueError(f"{key} compares with the base, and this recipe starts from random weights")
        if self.tokenizer.chat and self.lora:
            raise ValueError("tokenizer.chat adds tokens, which an adapter cannot learn. Remove it or [lora]")
        return self

    @model_validator(mode="after")
    def _keys_fit_the_objective(self) -> Self:
        objective = self.train.objective
        for name, section in (("decision", self.decision), ("fields", self.fields)):
            if section and objective != name:
                raise ValueError(f'[{name}] belongs to train.objective = "{name}". Set that, or remove it')
        if objective == "lm":
            if not (self.model.base or self.model.hidden):
                raise ValueError("model: give a base, or a shape with at least hidden, layers and heads")
            return self
        if objective == "fields":
            unfit = {"[lora]": self.lora, "gates": self.gates, "model.hidden": self.model.hidden}
            foreign = {
                "data.watch": self.data.watch,
                "data.swap": self.data.swap,
                "tokenizer.source": self.tokenizer.source,
            }
            if name := next((key for key, value in (*unfit.items(), *foreign.items()) if value), ""):
                raise ValueError(f"{name} is not for a field student. Remove it, or give `distill` --format gguf")
            self.fields = self.fields or Fields()
            self.model = self.model if self.fields.encoder and self.fields.network else Model()
            return self
        if not self.model.base:
            raise ValueError("a decision model starts from a trained encoder. Give --base MODEL")
        distill, lora = self.distill or Distill(), self.lora or Lora()
        for key, given in {
            "tokenizer.source": self.tokenizer.source,
            "tokenizer.chat": self.tokenizer.chat,
            "data.pack": self.data.pack,
            "data.swap": self.data.swap,
            "tokenizer.task": self.tokenizer.task,
            "data.watch": self.data.watch,
            "data.min_chars": self.data.min_chars,
            "distill.cache": distill.cache,
            "distill.frozen": distill.frozen != "exact",
            "lora.frozen": lora.frozen != "exact",
        }.items():
            if given:
                raise ValueError(f"{key} is for language models, and this recipe trains a decision model. Remove it")
        if "targets" not in lora.model_fields_set:
            lora.targets = ["all-linear"]  # no encoder has a q_proj
        self.decision = self.decision or Decision()
        return self

    @model_validator(mode="after")
    def _choices_fit_together(self) -> Self:
        if self.lora and not self.model.base:
            raise ValueError("[lora] adapts a base, and random weights have nothing to adapt. Give --base MODEL")
        if self.takes_steps and not (self.budget.steps or self.budget.tokens or self.budget.minutes):
            raise ValueError("no budget. Give --steps, --tokens or --minutes, or set one under [budget]")
        # Rates that suit random weights would wreck trained ones.
        fresh, optimizer = not self.model.base, self.optimizer
        optimizer.name = optimizer.name or ("muon" if fresh else "adamw")
        optimizer.muon_lr = optimizer.muon_lr or (0.02 if fresh else 0.001)
        optimizer.adamw_lr = optimizer.adamw_lr or (0.006 if fresh else 2e-4 if self.lora else 5e-5)
        self.train.keep = self.train.keep or ("best" if self.lora else "last")
        return self

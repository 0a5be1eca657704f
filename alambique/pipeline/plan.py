"""Work out what a run will cost, and how it fits the machine, before any weight is downloaded or loaded."""

import logging
import math
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from alambique.data.tokens.tokenizer import Vocabulary
from alambique.decide.encoder import freeze_pooler
from alambique.errors import InputError
from alambique.fields.sizes import size_of
from alambique.files import cache_folder, nearest_existing
from alambique.formatting import human_size
from alambique.kernels.compiling import can_compile
from alambique.kernels.devices import Precision, choose_device, choose_precision, free_memory, process_memory
from alambique.kernels.fast.int16 import beats_fp32
from alambique.kernels.frozen.int8_kernel import beats_onednn
from alambique.logits.cache import SAMPLES
from alambique.logits.store import bytes_per_token
from alambique.pipeline.inputs import Inputs
from alambique.pipeline.memory import activation_bytes, working_bytes
from alambique.pipeline.task import Task, Transformer
from alambique.runs.launch import local_processes, processes
from alambique.trainer.optimizers import inner_matrices

EXECUTION_KEYS = ("micro_batch", "recompute", "compile")
USABLE_SHARE = 0.8  # The rest of the free memory is left for fragmentation.
CPU_MICRO_BATCH_TOKENS = 4096  # Larger micro-batches fall out of the caches, and are no faster.
WIDE, WIDE_MICRO_BATCH_TOKENS = 512, 1536
GPU_MICRO_BATCH_TOKENS = 1 << 14
GPU_FLOPS = 50e12  # This rough speed only serves to guess how long a budget of steps or tokens takes.
CORE_FLOPS = 1e11  # This one only serves to guess whether a budget of minutes reads its text more than once.
COMPILING_REPAID_SECONDS = 300
CACHE_REPAID_PASSES = 1.2  # The pass that fills a teacher's cache is slower than a live one.
LARGE_GAP = 30
BYTES_A_WORD = 12  # A file of rows has about this many for each word of input.
ONE_COPY_WIDTH = 1.1  # These are bytes a parameter, since the output layer stays as it is stored.
INT16_WIDTH = 128  # In a narrower model, rounding the factors costs what their products save.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    parameters: int
    trainable_parameters: int
    teacher_parameters: int | None
    tokens_per_step: int
    steps: int | None  # None where only the clock can tell
    device: str
    precision: Precision
    processes: int
    micro_batch: int
    recompute: bool
    compile: bool
    memory_bytes: int
    disk_bytes: int
    download_bytes: int
    teacher_cache_bytes: int | None
    int16: bool = False
    one_copy: bool = False  # An int8 base then keeps no second copy for the backward pass.

    @property
    def cached_teacher(self) -> bool:
        return self.teacher_cache_bytes is not None

    def choices(self) -> dict[str, Any]:
        keys = "device", "precision", "int16", "one_copy", "cached_teacher", "processes", *EXECUTION_KEYS
        return {key: getattr(self, key) for key in keys}


def make_plan(task: Task, vocabulary: Vocabulary | None, chosen: dict[str, Any]) -> Plan:
    """Plan a run. An earlier invocation's choices, in `chosen`, are kept where they can be, so that results are too."""
    inputs, recipe = task.inputs, task.inputs.recipe
    device = choose_device(recipe.train.device)
    precision = choose_precision(device, recipe.train.precision)
    same_place = (chosen.get("device"), chosen.get("processes")) == (device.type, processes())
    if same_place and chosen["precision"] == "fp32":
        precision = "fp32"

    if not isinstance(task, Transformer):
        return _field_plan(inputs, device, precision)
    model = task.skeleton(vocabulary)
    config, parameters = model.config, sum(weight.numel() for weight in model.parameters())
    if recipe.lora:
        from alambique.lora.adapter import attach_adapter

        attach_adapter(model, recipe.lora)
        freeze_pooler(model)
    trained = {name: weight.numel() for name, weight in model.named_parameters() if weight.requires_grad}
    trainable = sum(trained.values())
    one_moment = sum(trained.get(name, 0) for name in inner_matrices(model)) if recipe.optimizer.name == "muon" else 0
    checkpoint = 4 * (3 * trainable - one_moment + (trainable if recipe.train.keep == "best" else 0))
    fixed = working_bytes(device) + checkpoint + 4 * trainable
    if recipe.lora:
        fixed += parameters * _stored_width(config)
    elif device.type != "cpu" and precision != "fp32":
        fixed += 2 * parameters  # Autocast keeps a 16-bit copy of each weight for the backward pass.

    teacher_parameters = None
    if inputs.teacher:
        teacher = task.skeleton(vocabulary, inputs.teacher)
        teacher_parameters = sum(weight.numel() for weight in teacher.parameters())
        fixed += teacher_parameters * _stored_width(teacher.config)
        if teacher_parameters > LARGE_GAP * parameters and task.predicts_tokens:
            log.warning(
                "The teacher is %d times the student's size. Past about %d, a middle model usually teaches better: "
                "see the recipe mangaba-mid-10m-distill.",
                round(teacher_parameters / parameters),
                LARGE_GAP,
            )

    context, longest, shared = task.row_tokens()
    rows, train = -(-recipe.train.batch // processes()), recipe.train
    step_tokens, budget = train.batch * context, recipe.budget
    limits = [limit for limit in (budget.steps, budget.tokens and -(-budget.tokens // step_tokens)) if limit]
    kept = chosen if same_place else {}

    room = USABLE_SHARE * free_memory(device) / (local_processes() if device.type == "cpu" else 1) - fixed
    text, frozen = config.get_text_config(), recipe.lora is not None
    token_bytes = partial(activation_bytes, text, device, precision, longest, frozen, task.predicts_tokens)
    can_share = recipe.lora and recipe.lora.frozen == "int8" and device.type == "cpu" and beats_onednn()
    if one_copy := bool(can_share and kept.get("one_copy", longest * token_bytes(False) > room)):
        saved = parameters * (_stored_width(config) - ONE_COPY_WIDTH)
        fixed, room = fixed - saved, room + saved
    # Whoever asks for fp32 by name gets it.
    suits_int16 = precision == "fp32" != train.precision and text.hidden_size >= INT16_WIDTH
    int16 = kept.get("int16", suits_int16) if train.int16 == "auto" else train.int16
    int16 = int16 and device.type == "cpu" and beats_fp32()
    if train.recompute is True and not model.supports_gradient_checkpointing:
        raise InputError(f"train.recompute: transformers cannot recompute a {text.model_type} model. Leave it out.")
    too_large = (longest + shared) * token_bytes(False) > room and model.supports_gradient_checkpointing
    recompute = kept.get("recompute", too_large) if train.recompute == "auto" else train.recompute
    row_bytes, shared_bytes = longest * token_bytes(recompute), shared * token_bytes(recompute)
    most = _micro_batch_tokens(text, device, int16) // context
    fitting = max(1, min(most, int((room - shared_bytes) / row_bytes)))
    micro_batch = min(train.micro_batch or kept.get("micro_batch") or _micro_batch(rows, fitting, device), rows)

    tokens = min(limits, default=math.inf) * step_tokens / processes()
    seconds = min(60 * (budget.minutes or math.inf), 6 * parameters * tokens / GPU_FLOPS)
    repays = task.predicts_tokens and seconds >= COMPILING_REPAID_SECONDS and can_compile(device)
    compiles = kept.get("compile", repays) if train.compile == "auto" else train.compile

    cache, cached = None, recipe.distill.cache if recipe.distill else False
    corpus_tokens = sum(corpus.size for corpus in inputs.training) / 3 if cached else 0
    if cached == "auto":
        flops = 60 * (budget.minutes or math.inf) * CORE_FLOPS * max(2, torch.get_num_threads())
        reached = min(tokens, flops / (6 * parameters + 2 * (teacher_parameters or 0))) * processes()
        cached = chosen.get("cached_teacher", device.type == "cpu" and reached > CACHE_REPAID_PASSES * corpus_tokens)
    if cached:
        tokens = min([corpus_tokens, *(limit * step_tokens for limit in limits)])
        cache = int(tokens * bytes_per_token(SAMPLES, config.get_text_config().vocab_size))
    models = {part for model in (inputs.base, inputs.teacher) if model for part in (model, model.base)}
    return Plan(
        parameters=parameters,
        trainable_parameters=trainable,
        teacher_parameters=teacher_parameters,
        tokens_per_step=step_tokens,
        steps=min(limits, default=None),
        device=device.type,
        precision=precision,
        processes=processes(),
        micro_batch=micro_batch,
        recompute=recompute,
        compile=compiles,
        memory_bytes=int(fixed + shared_bytes + micro_batch * row_bytes + process_memory(device)),
        disk_bytes=2 * checkpoint + 4 * trainable,  # a checkpoint, its replacement, and the model
        download_bytes=sum(model.missing_bytes() for model in models),
        teacher_cache_bytes=cache,
        int16=int16,
        one_copy=one_copy,
    )


def _field_plan(inputs: Inputs, device: torch.device, precision: Precision) -> Plan:
    """Plan a field student. Its batches are small, so its memory is mostly that of its rows' frozen vectors."""
    settings, base = inputs.recipe.fields, inputs.base
    assert settings
    if processes() > 1:
        raise InputError("a field student trains in one process. Start it without a launcher.")
    words = int(sum(corpus.size for corpus in inputs.training)) // BYTES_A_WORD
    size = size_of(base.config if base else None, settings, words // 10, 0)
    trained = size.head
    vectors = 4 * size.hidden * min(words, settings.rows * 50)
    return Plan(
        parameters=size.parameters,
        trainable_parameters=trained,
        teacher_parameters=None,
        tokens_per_step=settings.batch_words,
        steps=inputs.recipe.budget.steps,
        device=device.type,
        precision=precision,
        processes=1,
        micro_batch=settings.batch_words,
        recompute=False,
        compile=False,
        memory_bytes=int(working_bytes(device) + 16 * trained + 6 * size.parameters + vectors + process_memory(device)),
        disk_bytes=24 * trained + size.parameters,
        download_bytes=base.missing_bytes() if base else 0,
        teacher_cache_bytes=None,
    )


def shortages(plan: Plan, inputs: Inputs, out: Path) -> list[str]:
    """Return what this machine lacks for the plan, with advice."""
    device, found = choose_device(plan.device), []
    free = free_memory(device) + process_memory(device)
    if plan.memory_bytes > free:
        found.append(
            f"the run needs about {human_size(plan.memory_bytes)} of memory, and {human_size(free)} are free. "
            f"Close other programs, or choose {_smaller(inputs, plan.micro_batch)}."
        )
    if plan.disk_bytes > (free := _free_disk(out)):
        found.append(
            f"the run needs {human_size(plan.disk_bytes)} of disk, and {out} has {human_size(free)}. "
            "Free some, or choose an --out on a larger disk."
        )
    # Only a warning: the size is a bound, which the clock or the rows already cached may leave far off.
    if (plan.teacher_cache_bytes or 0) > (free := _free_disk(cache_folder())):
        log.warning("The teacher cache may outgrow the %s that are free. ALAMBIQUE_CACHE moves it.", human_size(free))
    return found


def out_of_memory_advice(inputs: Inputs, plan: Plan, saved_step: int) -> str:
    """Explain a run that ran out of memory after all. A single process has by then tried the smallest micro-batch."""
    saved = f" Step {saved_step} is saved." if saved_step else ""
    return (
        f"the {plan.device} device ran out of memory.{saved} Close other programs and run the command again, "
        f"or choose {_smaller(inputs, plan.micro_batch if plan.processes > 1 else 1)}."
    )


def _smaller(inputs: Inputs, micro_batch: int) -> str:
    first = "a lower train.micro_batch" if micro_batch > 1 else "a shorter data.context"
    recompute = ", train.recompute=true" if inputs.recipe.train.recompute is False else ""
    lora = ", LoRA instead of training every weight" if inputs.base and not inputs.recipe.lora else ""
    return f"{first}{recompute}{lora} or a smaller model"


def _free_disk(place: Path) -> int:
    return shutil.disk_usage(nearest_existing(place)).free


def _stored_width(config: PreTrainedConfig) -> int:
    return 2 if "16" in str(config.dtype) else 4


def _micro_batch_tokens(config: PreTrainedConfig, device: torch.device, int16: bool) -> int:
    if device.type != "cpu":
        return GPU_MICRO_BATCH_TOKENS
    # In int16 the products are so quick that mapping a wide model's activations anew takes a tenth of the step.
    return WIDE_MICRO_BATCH_TOKENS if int16 and config.hidden_size >= WIDE else CPU_MICRO_BATCH_TOKENS


def _micro_batch(rows: int, fitting: int, device: torch.device) -> int:
    """Split `rows` evenly. An accelerator prefers an exact divisor, since each shape is compiled and tuned anew."""
    even = -(-rows // -(-rows // fitting))
    divisors = [] if device.type == "cpu" else [size for size in range(even, even // 2, -1) if rows % size == 0]
    return max(divisors, default=even)

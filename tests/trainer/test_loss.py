import pytest
import torch
from torch import nn

from alambique.trainer import loss as head_module
from alambique.trainer.loss import Samples, head_loss, sample_targets, token_losses

ROWS, HIDDEN, WIDTH = 37, 24, 101
MIX = {"ce_weight": 0.3, "kl_weight": 0.7}


@pytest.fixture(autouse=True, params=["kernels", "plain"])
def small_chunks(request, monkeypatch):
    monkeypatch.setenv("ALAMBIQUE_KERNELS", "1" if request.param == "kernels" else "0")
    monkeypatch.setattr(head_module, "CPU_CHUNK_LOGITS", 1)
    monkeypatch.setattr(head_module, "MIN_CHUNK_ROWS", 12)  # which leaves a last chunk of one row
    torch.manual_seed(0)


def batch(rows=ROWS, width=HIDDEN):
    return (3 * torch.randn(rows, width)).requires_grad_(), torch.randint(WIDTH, (rows,))


def formula(logits, labels, teacher=None, ce_weight=1.0, kl_weight=0.0, temperature=1.0, vocabulary=None):
    logits = logits.double()
    ce = nn.functional.cross_entropy(logits, labels, reduction="sum")
    if teacher is None:
        return {"loss": ce_weight * ce, "ce": ce}
    student = (logits[:, :vocabulary] / temperature).log_softmax(1)
    if isinstance(teacher, Samples):
        kl = -student.gather(1, teacher.tokens).mean(1).sum() - teacher.entropy.sum()
    else:
        wanted = (teacher(slice(None))[:, :vocabulary].double() / temperature).softmax(1)
        kl = nn.functional.kl_div(student, wanted, reduction="sum")
    return {"loss": ce_weight * ce + kl_weight * temperature**2 * kl, "ce": ce, "kl": kl}


def assert_matches_formula(head, hidden, labels, bf16=False, **options):
    sources = [tensor for tensor in (hidden, *head.parameters()) if tensor.requires_grad]
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        found = head_loss(head, hidden, labels, **options)
    expected = formula(head(hidden), labels, **options)
    assert found.keys() == expected.keys()
    for name, value in found.items():
        assert value.dtype == torch.float32 and value.requires_grad == (name == "loss")
        assert value.item() == pytest.approx(expected[name].item(), rel=5e-3 if bf16 else 1e-5)
    gradients = (torch.autograd.grad(losses["loss"] / 7, sources) for losses in (found, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() <= (2e-2 if bf16 else 1e-5) * theirs.norm()


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("kind", ["none", "logits", "samples"])
@pytest.mark.parametrize(
    ("temperature", "vocabulary", "teacher_width"), [(1, None, WIDTH), (2.5, None, WIDTH), (1, 70, 128), (0.5, 64, 64)]
)
def test_losses_and_gradients_match_float64(bf16, kind, temperature, vocabulary, teacher_width):
    logits = 3 * torch.randn(ROWS, teacher_width)
    samples = sample_targets(logits[:, :vocabulary], temperature, 8, torch.rand(ROWS))
    teacher = {"none": None, "logits": logits.__getitem__, "samples": samples}[kind]
    options = {"teacher": teacher, "temperature": temperature, "vocabulary": vocabulary}
    assert_matches_formula(nn.Linear(HIDDEN, WIDTH, bias=False), *batch(), bf16, **MIX, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_teacher_of_any_precision_may_rule_tokens_out(dtype):
    logits = torch.randn(ROWS, WIDTH).to(dtype)
    logits[:, ::3] = -torch.inf
    assert_matches_formula(nn.Identity(), *batch(width=WIDTH), teacher=logits.__getitem__, **MIX)


class Capped(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def with_lora():
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=2, target_modules=["head"], init_lora_weights=False)
    return inject_adapter_in_model(config, nn.ModuleDict({"head": nn.Linear(HIDDEN, WIDTH, bias=False)}))["head"]


def with_hook():
    head = nn.Linear(HIDDEN, WIDTH, bias=False)
    head.register_forward_hook(lambda module, inputs, out: out / 2)
    return head


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Linear(HIDDEN, WIDTH),
        lambda: nn.Linear(HIDDEN, WIDTH, bias=False).requires_grad_(False),
        lambda: Capped(HIDDEN, WIDTH, bias=False).requires_grad_(False),
        with_lora,
        with_hook,
    ],
)
def test_any_output_layer_gives_its_own_logits(build, bf16):
    assert_matches_formula(build(), *batch(), bf16)


def test_the_head_trains_on_frozen_features():
    hidden, labels = batch()
    assert_matches_formula(nn.Linear(HIDDEN, WIDTH, bias=False), hidden.detach(), labels)


def test_a_tied_weight_gets_its_whole_gradient_at_once():
    head, (_, labels), arrivals = nn.Linear(HIDDEN, WIDTH, bias=False), batch(), []
    (expected,) = torch.autograd.grad(formula(head(head.weight[labels]), labels)["loss"], head.weight)
    head.weight.register_post_accumulate_grad_hook(arrivals.append)  # where DDP waits
    head_loss(head, head.weight[labels], labels)["loss"].backward()
    assert len(arrivals) == 1
    torch.testing.assert_close(head.weight.grad, expected)


def test_no_positions_give_zero_loss_and_zero_gradients():
    head, (hidden, labels) = nn.Linear(HIDDEN, WIDTH, bias=False), batch(0)
    losses = head_loss(head, hidden, labels, teacher=torch.zeros(0, WIDTH).__getitem__, **MIX)
    losses["loss"].backward()
    assert [value.item() for value in losses.values()] == [0, 0, 0]
    assert not head.weight.grad.any() and hidden.grad.shape == hidden.shape
    assert token_losses(head, hidden, labels).shape == (0,)


def test_scoring_needs_no_gradients():
    head, (hidden, labels) = nn.Linear(HIDDEN, WIDTH, bias=False), batch()
    expected = nn.functional.cross_entropy(head(hidden), labels, reduction="none").detach()
    torch.testing.assert_close(token_losses(head, hidden, labels), expected)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            loss = head_loss(head, hidden, labels)["loss"]
        assert not loss.requires_grad and loss.item() == pytest.approx(expected.sum().item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("column", [1, WIDTH - 1])
def test_a_non_finite_logit_gives_a_non_finite_loss(dtype, value, column):
    logits, labels = torch.randn(ROWS, WIDTH).to(dtype), torch.zeros(ROWS, dtype=torch.int64)
    logits[20, column] = value
    assert not head_loss(nn.Identity(), logits, labels)["loss"].isfinite()
    if value != -torch.inf:
        losses = head_loss(nn.Identity(), torch.randn(ROWS, WIDTH), labels, teacher=logits.__getitem__, **MIX)
        assert not losses["loss"].isfinite()


@pytest.mark.parametrize("token", [-100, WIDTH])
def test_tokens_outside_the_vocabulary_are_refused(token):
    logits, labels = batch(width=WIDTH)
    with pytest.raises((IndexError, RuntimeError)):
        head_loss(nn.Identity(), logits, torch.full((ROWS,), token))
    with pytest.raises((IndexError, RuntimeError)):
        head_loss(nn.Identity(), logits, labels, teacher=Samples(torch.full((ROWS, 2), token), torch.zeros(ROWS)))


def test_a_teacher_of_another_width_is_refused():
    with pytest.raises(ValueError, match="teacher has 64 logits"):
        head_loss(nn.Identity(), *batch(width=WIDTH), teacher=torch.zeros(ROWS, 64).__getitem__)


def test_samples_give_the_full_kl_and_its_gradient_in_expectation(monkeypatch):
    monkeypatch.setattr(head_module, "MIN_CHUNK_ROWS", 1000)
    draws, options = 2000, {"ce_weight": 0.0, "kl_weight": 1.0, "temperature": 2.0}
    teacher, (student, label) = 4 * torch.randn(1, WIDTH), batch(1, WIDTH)
    full = formula(student, label, teacher.__getitem__, **options)["loss"]
    with torch.autocast("cpu", torch.bfloat16):  # A bf16 run draws them under autocast.
        samples = sample_targets(teacher.expand(draws, -1), 2.0, 8, (torch.arange(draws) + 0.5) / draws)
    mean = head_loss(nn.Identity(), student.expand(draws, -1), label.expand(draws), teacher=samples, **options)["loss"]
    mean = mean / draws
    assert mean.item() == pytest.approx(full.item(), rel=2e-3)
    torch.testing.assert_close(*(torch.autograd.grad(loss, student)[0] for loss in (mean, full)), atol=2e-4, rtol=0)


@pytest.mark.parametrize("offset", [0.0, 0.3, 1 - 2**-24])
def test_each_token_is_drawn_within_one_of_its_share(offset):
    logits = 3 * torch.randn(ROWS, WIDTH)
    logits[:, [0, -1]] = -torch.inf
    tokens = sample_targets(logits, 1.0, 32, torch.full((ROWS,), offset)).tokens
    counts = nn.functional.one_hot(tokens, WIDTH).sum(1)
    assert (counts - 32 * logits.softmax(1)).abs().max() <= 1
    assert not counts[:, [0, -1]].any()

"""Which network learns when, at which rate, from which losses."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from pyzsl._core import Context, Stage, one_cycle
from pyzsl.zeroshot._batches import Batches
from pyzsl.zeroshot._preprocessing import Preparer
from pyzsl.zeroshot._presets import configs_of
from pyzsl.zeroshot._task import Task
from pyzsl.zeroshot._training import GenerativeTrainer


@pytest.fixture(autouse=True)
def _plain():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def trainer_of(method="tf-vaegan", preset="cub", **settings):
    """A pass is one batch."""
    recipe = configs_of(method, preset)[preset].changed({"hidden_size": 8, "epochs": 2} | settings)
    task = Task(torch.rand(40, 6), torch.arange(40) % 4, torch.rand(5, 3))
    return GenerativeTrainer(
        Stage("test", ""), Preparer(task)(None), recipe, Context(0, torch.device("cpu"))
    )


def weights(trainer):
    return {name: parameters_to_vector(own) for name, own in trainer._parameters.items()}


def learners(trainer):
    before = weights(trainer)
    trainer.step()
    return {name for name, now in weights(trainer).items() if not torch.equal(now, before[name])}


def turns(trainer, name):
    return int(trainer._optimizer.state[trainer._parameters[name][0]]["step"])


ALL = {"encoder", "generator", "critic", "decoder"}


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("tf-vaegan", [ALL, ALL | {"feedback"}] * 2),
        ("critic-feedback", [ALL, ALL | {"feedback"}] * 2),
        ("two-stage-feedback", [ALL] * 2 + [{"critic", "decoder", "feedback"}] * 2),
        ("f-vaegan-d2", [ALL - {"decoder"}] * 2),
        ("f-clswgan", [{"generator", "critic"}] * 2),
    ],
)
def test_networks_take_their_turns(method, expected):
    trainer = trainer_of(method)
    assert [learners(trainer) for _ in range(trainer.steps)] == expected


@pytest.mark.parametrize(("preset", "decoder"), [("cub", 6), ("awa2", 5)])
def test_a_step_has_five_critic_and_decoder_turns(preset, decoder):
    trainer = trainer_of(preset=preset)
    trainer.step()
    assert [turns(trainer, n) for n in ("critic", "decoder", "generator")] == [5, decoder, 1]


def test_adams_first_step_moves_each_network_by_its_own_rate():
    trainer = trainer_of(encoder_rate=1e-3, generator_rate=1e-2)
    before = weights(trainer)
    trainer.step()
    moves = [(weights(trainer)[n] - before[n]).abs().max().item() for n in ("encoder", "generator")]
    assert moves == pytest.approx([1e-3, 1e-2], rel=1e-3)


def test_rates_follow_one_cycle_only_if_asked():
    for cycle, expected in (True, [one_cycle(n / 8) for n in (1, 3, 5, 7)]), (False, [1] * 4):
        trainer, shares = trainer_of(one_cycle=cycle), []
        for _ in range(trainer.steps):
            trainer.step()
            shares.append(trainer._optimizer.param_groups[0]["lr"] / 1e-4)
        assert shares == pytest.approx(expected)


def test_all_networks_but_the_encoder_have_the_low_momentum_of_a_gan():
    groups = trainer_of()._optimizer.param_groups
    expected = dict.fromkeys(ALL | {"feedback"}, (0.5, 0.999)) | {"encoder": (0.9, 0.999)}
    assert {group["name"]: group["betas"] for group in groups} == expected


def test_each_critic_turn_has_a_new_batch(monkeypatch):
    trainer, numbers, draw = trainer_of(), [], Batches.__getitem__
    monkeypatch.setattr(Batches, "__getitem__", lambda b, n: (numbers.append(n), draw(b, n))[1])
    trainer.step()
    trainer.step()
    assert numbers == list(range(10))


@pytest.mark.parametrize(("adaptive", "weight"), [(False, 10), (True, 10 / 1.1)])
def test_a_step_adapts_the_penalty_weight_only_if_asked(adaptive, weight):
    trainer = trainer_of(adaptive_penalty=adaptive)
    trainer.step()  # the critic starts nearly flat, so its penalty is just below 1
    assert trainer.objective.penalty_weights["critic"] == pytest.approx(weight)


@pytest.mark.parametrize(("penalty", "weight"), [(1.06, 11), (1.02, 10), (1.0, 10 / 1.1)])
def test_the_penalty_weight_follows_the_authors_rule(penalty, weight):
    objective = trainer_of().objective
    objective.adapt_penalties({"critic_penalty": penalty})
    assert objective.penalty_weights["critic"] == pytest.approx(weight)


def test_beta_ramps_from_zero():
    trainer, betas = trainer_of("gcm-cf", epochs=300), []
    for trainer.done in (0, 2 * 20, 2 * 80, 2 * 200):
        betas.append(trainer.plan()[0].kl_weight)
    assert betas == [0, 1.5, 6, 6]


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("tf-vaegan", {"reconstruction": 1, "kl": 1, "adversarial": 10, "cycle_fake": 0.01}),
        ("f-clswgan", {"adversarial": 1, "classification": 0.01}),
        (
            "gcm-cf",
            {"reconstruction": 1, "kl": 6, "contrastive": 1, "adversarial": 10, "cycle_fake": 0.01},
        ),
    ],
)
def test_published_losses_have_their_weights(method, expected):
    trainer = trainer_of(method, kl_ramp_epochs=0)
    terms = trainer.objective("generator", trainer.batches[0], trainer.plan()[0])
    assert {name: weight for name, (weight, _) in terms.items()} == expected


def test_the_generator_raises_the_score_that_the_critic_lowers():
    trainer = trainer_of(fakes="prior")
    objective, given = trainer.objective, (trainer.batches[0], trainer.plan()[0])
    # A critic whose score is the sum of the features, which a sigmoid starts at one half each.
    critic = objective.critics["critic"]
    for parameter in critic.parameters():
        parameter.zero_()
    critic.fc1.weight[0], critic.fc2.weight[0, 0] = 1, 1
    real = given[0].x.sum(1).mean().item()
    terms = objective("critic", *given) | objective("generator", *given)
    found = [terms[name][1].item() for name in ("critic", "critic_penalty", "adversarial")]
    assert found == pytest.approx([3 - real, (6**0.5 - 1) ** 2, -3], abs=0.01)


def test_contrastive_loss_with_faint_feedback_is_the_fused_one():
    trainer = trainer_of("gcm-cf", negatives=2)
    batch, phase, found = trainer.batches[0], trainer.plan()[0], []
    trainer.model.generator.fc2.weight *= 100
    for strength in (0, 1e-6, 1e3):
        torch.manual_seed(0)
        terms = trainer.objective("generator", batch, phase._replace(strength=strength))
        found.append(terms["contrastive"][1])
    torch.testing.assert_close(found[1], found[0], rtol=1e-4, atol=0)
    assert not torch.isclose(found[2], found[0], rtol=1e-4)


def test_mixed_precision_follows_float32():
    losses = []
    for mixed in (False, True):
        torch.manual_seed(0)
        trainer = trainer_of("gcm-cf", mixed_precision=mixed)
        assert learners(trainer) | learners(trainer) == ALL | {"feedback"}
        losses.append(trainer._losses["reconstruction"] + trainer._losses["contrastive"])
    assert losses[1] != losses[0]
    assert losses[1] == pytest.approx(losses[0], rel=0.02)


def test_one_cycle_is_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, 1000, pct_start=0.1)
    for step in range(999):
        assert one_cycle((step + 0.5) / 1000) == pytest.approx(schedule.get_last_lr()[0], abs=0.01)
        optimizer.step()
        schedule.step()

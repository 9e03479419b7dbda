"""The losses and advantages, against values worked out on paper."""

import math

import numpy as np
import pytest
import torch
from pytest import approx

from hetrl.backends.torch.engine.batch import Episode
from hetrl.backends.torch.engine.losses import (
    actor_loss,
    check_rollout,
    generalised_advantages,
    group_advantages,
    policy_terms,
    value_terms,
    whitened,
)
from hetrl.errors import RunError
from hetrl.spec.training import Training


def test_a_ratio_is_clipped_only_where_that_makes_the_loss_larger():
    new = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    loss = policy_terms(new, torch.zeros(5), torch.tensor([2.0, -2, 2, -2, 1]), clip=0.2)["policy_loss"]
    assert loss.tolist() == approx([-2.4, 3.0, -1.0, 1.6, -1.1])
    assert torch.autograd.grad(loss.sum(), new)[0].tolist() == approx([0, 3.0, -1.0, 0, -1.1])


def test_the_mean_of_the_kl_term_is_the_divergence():
    policy, reference = torch.tensor([0.75, 0.25]), torch.tensor([0.5, 0.5])
    terms = policy_terms(policy.log(), policy.log(), torch.zeros(2), 0.2, reference.log())
    assert float(policy @ terms["kl"]) == approx(0.75 * math.log(1.5) + 0.25 * math.log(0.5), rel=1e-6)


def test_a_value_gains_nothing_by_leaving_its_old_one_far():
    terms = value_terms(torch.tensor([2.0, 2.0, 0.25]), torch.zeros(3), torch.tensor([3.0, -1, 1]), clip=0.5)
    assert terms["value_loss"].tolist() == approx([2.5**2 / 2, 3**2 / 2, 0.75**2 / 2])


def test_a_stale_token_counts_by_its_probability_now_over_then_up_to_two():
    then, now = np.log(np.array([[0.4, 0.2, 0.1], [0.1, 0.3, 0.9]], np.float32))
    batch = [Episode(np.zeros(1), np.zeros(3), then, reward=4.0, weights_step=0, written=np.ones(3, bool))]

    def advantages(outputs, stale):
        return actor_loss(batch, outputs, 1, Training(), stale).columns["advantages"][0].tolist()

    assert advantages({"actor_logprob": [now]}, stale=True) == approx([1, 6, 8])
    assert advantages({"actor_logprob": [now]}, stale=False) == [4, 4, 4]
    assert advantages({}, stale=True) == [4, 4, 4]  # the ratio is then to the policy that drew them


def test_a_rollout_that_is_not_the_trainers_model_ends_the_run():
    drawn = np.log(np.array([0.4, 0.2, 0.1], np.float32))
    batch = [Episode(np.zeros(1), np.zeros(3), drawn, reward=0.0, weights_step=0, written=np.ones(3, bool))]
    check_rollout(batch, [drawn + 0.05])
    with pytest.raises(RunError, match=r"are 1\.00 from the trainer's"):
        check_rollout(batch, [drawn - [0, 0, 3]])


def test_group_advantages():
    assert group_advantages([1, 2, 3, 5, 5, 5], 3).tolist() == approx([-1, 0, 1, 0, 0, 0], abs=1e-5)
    assert group_advantages([4, -1], 1).tolist() == [4, -1]


def test_gae():
    # The errors are 0.5 * 2 - 1 = 0, 0.5 * 6 - 2 = 1 and 10 - 6 = 4, and each step back keeps a quarter.
    long, short = generalised_advantages([10, 1], [np.array([1, 2, 6.0]), np.array([3.0])], 0.5, 0.5)
    assert (long.tolist(), short.tolist()) == ([0.5, 2, 4], [-2])


def test_whitening_is_over_all_tokens():
    found = whitened([np.array([1, 1, 5], np.float32), np.array([5], np.float32)])
    assert np.concatenate(found).tolist() == approx([-1, -1, 1, 1], abs=1e-5)

import pytest

from hetrl.errors import InputError
from hetrl.launcher.verl.extra_overrides import change_warnings, extended

PLANNED = ["trainer.nnodes=2", "+critic.budget=8", "data.path='a b'"]
VARIABLES = "ray_kwargs.ray_init.runtime_env.env_vars"


def test_the_users_come_last_and_no_key_is_added_twice():
    further = ["trainer.nnodes=3", "+critic.budget=4", f"+{VARIABLES}.MINE='x=y\nz'"]
    assert extended(PLANNED, further) == ["trainer.nnodes=2", "data.path='a b'", *further]


@pytest.mark.parametrize(
    ("override", "warns"),
    [
        ("trainer.nnodes=3", True),
        ("++critic.budget=4", True),
        ("~critic.budget", True),
        ("trainer={nnodes:3}", True),
        ("trainer.nnodes=2", False),
        ('data.path="a b"', False),
        ("trainer.nnodes_more=3", False),
    ],
)
def test_a_change_to_the_plan_is_warned_of(override, warns):
    assert len(list(change_warnings(PLANNED, [override]))) == warns


@pytest.mark.parametrize(
    "override",
    [
        f"++{VARIABLES}.HETRL_PLACEMENT=v1.x",
        f"~{VARIABLES}.VERL_USE_EXTERNAL_MODULES",
        f"{VARIABLES}=null",
        "+ray_kwargs.ray_init.address=local",
        "--config-name=mine",
        "trainer.nnodes",
    ],
)
def test_what_would_undo_the_pinning_or_is_no_override_is_refused(override):
    with pytest.raises(InputError):
        extended(PLANNED, [override])


@pytest.mark.parametrize(
    ("given", "last"),
    [
        ("trainer.logger=['wandb', 'file']", "++trainer.logger=[console,wandb,file]"),
        ("trainer.logger=wandb", "++trainer.logger=[console,wandb]"),
        ("trainer.logger=null", "++trainer.logger=[console]"),
        ("~trainer.logger", "++trainer.logger=[console]"),
        ("trainer.logger=[console]", "trainer.logger=[console]"),
    ],
)
def test_the_console_stays_among_the_loggers(given, last):
    assert extended(PLANNED, [given])[-1] == last


def test_loggers_and_validation_are_the_users_to_change():
    planned = ["trainer.logger=[console]", "trainer.val_before_train=False"]
    further = ["trainer.logger=[wandb]", "trainer.val_before_train=True"]
    assert list(change_warnings(planned, further)) == []
    assert extended(planned, further)[-1] == "++trainer.logger=[console,wandb]"

"""Edits to a script: each reaches verl, and all else stays as it was typed."""

import pytest

from hetrl.backends.verl.text.script_editor import rewrite
from hetrl.errors import InputError
from tests.verl.scripts import arguments_from_bash

VERL = "python3 -m verl.trainer.main_ppo"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (f"{VERL} a.n=1 a.m=1  # a.n=1\n", f"{VERL} a.n=4 a.m=1  # a.n=1\n"),
        (f"N=${{N:-1}}  # why\n{VERL} a.n=$N\n", f"N=${{N:-4}}  # why\n{VERL} a.n=$N\n"),
        (f"N=1\n{VERL} a.n=$N a.batch=$((N * 8))\n", f"N=1\n{VERL} a.n=4 a.batch=$((N * 8))\n"),
        (f'N=1\n{VERL} a.n=$N a.name="run-$N"\n', f'N=1\n{VERL} a.n=4 a.name="run-$N"\n'),
        (f'X=(\n  "a.n=1"\n)\n{VERL} "${{X[@]}}"\n', f'X=(\n  "a.n=4"\n)\n{VERL} "${{X[@]}}"\n'),
        (
            f'{VERL} \\\n  a.m=1 \\\n  "$@" | tee log\n',
            f'{VERL} \\\n  a.m=1 \\\n  a.n=4 \\\n  "$@" | tee log\n',
        ),
        (f"N=1\n{VERL} a.n=$N\nevaluate $N\n", f"N=1\n{VERL} a.n=4\nevaluate $N\n"),
        (f"for x in 1 2; do {VERL} a.n=1 a.x=$x; done", f"for x in 1 2; do {VERL} a.n=4 a.x=$x; done"),
        (f'srun bash -c "{VERL} a.n=1"\n', f'srun bash -c "{VERL} a.n=4"\n'),
        (f"{VERL} a.n=1\n{VERL} a.n=1\n", f"{VERL} a.n=4\n{VERL} a.n=1\n"),
    ],
)
def test_a_value_changes_where_it_is_typed_unless_something_else_follows_it(before, after):
    assert rewrite(before, ["a.n=4"], [], 1, 8) == after


def test_a_removed_override_takes_its_line_along():
    assert rewrite(f"{VERL} \\\n  a.n=1 \\\n  a.m=1\n", [], ["a.n"], 1, 8) == f"{VERL} \\\n  a.m=1\n"


def test_new_overrides_do_not_follow_an_option_which_hydra_would_refuse():
    edited = rewrite(f"{VERL} a.m=1 --config-name ppo_trainer\n", ["a.n=4"], [], 1, 8)
    assert arguments_from_bash(edited) == ["a.m=1", "a.n=4", "--config-name", "ppo_trainer"]


def test_a_value_stays_text():
    change = "++a.n='$(x) `y` \"z\" *|'"
    assert arguments_from_bash(rewrite(f"{VERL} a.m=1\n", [change], [], 1, 8)) == ["a.m=1", change]


def test_a_batch_that_follows_slurms_sizes_keeps_its_value():
    script = f"#SBATCH -N 2 --gpus-per-node=4\n{VERL} a.n=$SLURM_NNODES a.batch=$((SLURM_NNODES * 64))\n"
    edited = rewrite(script, ["a.n=4"], [], 4, 8)
    assert edited == f"#SBATCH -N 4 --gpus-per-node=8\n{VERL} a.n=$SLURM_NNODES a.batch=128\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('--nodes="1" --gres="gpu:4090:4"', '--nodes="2" --gres="gpu:4090:8"'),
        ("-N 1 --ntasks-per-node=4 --gpus-per-task=1", "-N 2 --ntasks-per-node=8 --gpus-per-task=1"),
        ("-N 1 -n 1 --gpus=h100:4", "-N 2 -n 2 --gpus=h100:16"),
    ],
)
def test_slurm_is_asked_for_the_new_sizes_in_the_form_that_it_had(before, after):
    assert rewrite(f"#SBATCH {before}\n{VERL} a.n=1\n", [], [], 2, 8).startswith(f"#SBATCH {after}\n")


def test_ray_is_started_with_a_pools_new_size():
    script = f"G=4\nray start --num-gpus $G\n{VERL} trainer.n_gpus_per_node=$G\n"
    assert rewrite(script, ["trainer.n_gpus_per_node=8"], [], 1, 8) == script.replace("G=4", "G=8")


def test_what_cannot_be_edited_is_refused():
    with pytest.raises(InputError, match=r"cannot be edited to change a\.n"):
        rewrite(f"K=a.\n{VERL} ${{K}}n=1 a.m=1\n", [], ["a.n"], 1, 8)

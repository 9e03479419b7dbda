import csv
import gzip
import json
import tracemalloc
from pathlib import Path
from random import Random

import pytest
from pytest import approx

from hetrl.errors import InputError
from hetrl.profiler.verl_log import read_log, typical_step
from tests.profiler.logs import RAY, TIMES, lengths, line

SAMPLES = Path(__file__).parents[3] / "shared" / "samples"
READ = {key: value for key, value in TIMES.items() if key != "adv"}
THREE = line(1, gen=60.0) + line(2) + line(3, gen=31.0)


def numbers(path):
    return [step.number for step in read_log(path).steps]


@pytest.mark.parametrize(
    "form",
    [
        lambda text: text,
        lambda text: text.rstrip(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: b"caf\xe9 \xff\n" + text.encode(),
        lambda text: bytes(100_000) + text.encode(),
        lambda text: "".join(RAY.format(7) + row for row in text.splitlines(keepends=True)),
        lambda text: "".join(f"\x1b[0m{row}\x1b[0m\n" for row in text.splitlines()),
        lambda text: "".join(f"\r 1%|█ | [00:30, 30s/it]{row}\r 2%|█ |" for row in text.splitlines()),
        lambda text: "".join(json.dumps({"log": row}) + "\n" for row in text.splitlines(keepends=True)),
        lambda text: "".join(2 * row for row in text.splitlines(keepends=True)),
        lambda text: 2 * text,
        lambda text: text.replace("\n", " "),
        lambda text: text.replace(":5.0", ":np.float64(5.0)").replace(":12.0", ":1.2e+01"),
        lambda text: text.replace(":0.01", ":nan").replace(":804.727", ":-inf"),
        lambda text: text.replace("timing_s/", "timing/"),
        lambda text: text + "wandb:   timing_s/step ▂▁▃\nwandb:   timing_s/step 418.5\n",
        lambda text: "x" * 3_000_000 + "\n" + text,
    ],
)
def test_every_form_gives_the_same_steps(saved, form):
    log = read_log(saved(form(THREE)))
    assert [(step.number, step.seconds) for step in log.steps] == [(2, READ), (3, READ | {"gen": 31.0})]
    assert log.left_out == {"for warm-up": 1}


def test_keys_that_only_look_alike_are_not_read(saved):
    more = lengths(90, 200, 512) | {
        "timing_s/agent_loop/slowest/response_length": 3072,
        "timing_s/agent_loop/generate_sequences/max": 539.5,
        "timing_s/generate_sequences": 25.0,
        "timing_per_token_ms/gen": 0.05,
        "aborted/response_length/mean": 9.0,
        "response_length_non_aborted/mean": 7.0,
        "training/global_step": 2,
        "interval/mean": 1.0,
    }
    (step,) = read_log(saved(line(1) + line(2, more=more, RefPolicy=4.0))).steps
    assert (step.seconds, step.sizes) == (READ | {"ref": 4.0}, lengths(90, 200, 512))


def test_steps_that_did_more_than_train_are_left_out(saved):
    text = "step:0 - val-core/gsm8k/reward/mean@1:0.2\n" + line(1) + line(2, save_checkpoint=1e-5)
    text += line(3, testing=30.0) + line(4, more={"val/test_score/gsm8k": 0.5})
    text += line(5) + "step:5 - val-core/gsm8k/reward/mean@1:0.8\n" + line(6, save_checkpoint=9.0)
    text += "".join(line(7 + i, gen=bad) for i, bad in enumerate(["nan", "inf", -1, "30,5"])) + line(None)
    log = read_log(saved(text))
    assert [step.number for step in log.steps] == [2]
    assert list(log.left_out.values()) == [1, 3, 1, 4, 1]


@pytest.mark.parametrize(
    ("second_run", "kept"),
    [
        (line(1, gen=61.0) + line(2, gen=32.0), 2),
        (line(3, gen=61.0) + line(4), 4),
        ("Setting global step to 3\n" + line(4) + line(5), 5),
        (RAY.format(8) + line(4) + RAY.format(8) + line(5), 5),
        (line(0) + line(1, gen=61.0) + line(2, gen=32.0), 2),
    ],
)
def test_each_run_in_a_file_has_its_own_warm_up(saved, second_run, kept):
    assert numbers(saved(THREE + second_run)) == [2, 3, kept]


def test_a_step_may_take_several_lines(saved):
    (step,) = read_log(saved(line(1) + line(2, {"gen": 30.0}) + line(2, gen=None))).steps
    assert step.seconds == READ


def test_a_line_cut_off_anywhere_changes_no_figure(saved):
    times = TIMES | {"reward": 5.07e-05, "update_actor": 112.0, "step": 149.0}
    whole = line(1, times) + line(2, times)
    for end in range(len(last := line(3, times))):
        typical = typical_step([read_log(saved(whole + last[:end]))])
        assert typical.seconds == approx({key: times[key] for key in READ}), last[:end]


def test_a_fragment_is_used_with_a_warning(saved):
    typical = typical_step([read_log(saved(line(None)))])
    assert typical.seconds == READ
    assert "warm-up could not be told" in typical.warnings[0]


def test_a_stall_counts_for_nothing_and_lengths_come_from_the_same_steps(saved):
    steps = [(20.0, 100), (30.0, 150), (40.0, 200), (900.0, 50)]
    text = "".join(line(i, more=lengths(9, n), gen=gen, step=gen + 19) for i, (gen, n) in enumerate(steps, 2))
    typical = typical_step([read_log(saved(line(1) + text))])
    assert (typical.used, typical.seconds["gen"], typical.seconds["step"]) == (4, 35, 54)
    assert typical.sizes["response_length/mean"] == 175


def test_steps_that_only_warm_a_critic_up_are_left_out(saved):
    text = "".join(line(number, update_actor=None) for number in range(1, 6)) + line(6)
    typical = typical_step([read_log(saved(text))])
    assert (typical.seconds, typical.left_out) == (READ, {"for warm-up": 1, "for being incomplete": 4})


def test_a_log_of_another_kind_of_job_is_not_mixed_in(saved):
    other = saved(line(1) + line(2, values=3.0, gen=99.0), "ppo.log")
    typical = typical_step([read_log(other), read_log(saved(THREE))])
    assert typical.seconds["gen"] == 30.5
    assert typical.warnings[0].startswith(f"{other} was not used")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no usable step: no line has times"),
        ("step:0 - val/test_score:0.2\nwandb: timing_s/step 4.5\n", "no usable step: no line has times"),
        (line(1), "no usable step: left out 1 for warm-up; let the run go on"),
        (line(1) + line(2, testing=5.0), "1 for validation; raise trainer.test_freq"),
        (line(1) + line(2).partition("2.0 - timing_s/step")[0], "1 for being incomplete"),
        (Random(0).randbytes(5000), "is not text"),
        (gzip.compress(THREE.encode(), mtime=0), "is compressed"),
    ],
    ids=range(7),
)
def test_a_file_with_no_usable_step_is_refused(saved, content, message):
    with pytest.raises(InputError, match=rf"run\.log: .*{message}"):
        read_log(saved(content))


def test_a_long_log_is_not_held_in_memory(saved):
    path = saved(THREE + ("chatter " * 100 + "\n") * 20_000)
    numbers(path)  # the first read in a process loads chardet's tables
    tracemalloc.start()
    try:
        assert numbers(path) == [2, 3]
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="other people's logs are not in the repository")
def test_real_logs_give_the_figures_of_their_index():
    with (SAMPLES / "INDEX.csv").open(encoding="utf-8") as index:
        rows = [row for row in csv.DictReader(index) if row["kind"] == "verl_log"]
    assert rows
    for row in rows:
        expected, log = json.loads(row["expected"]), read_log(str(SAMPLES / row["file"]))
        assert len(log.steps) + log.left_out.total() == expected.get("timed_steps", 1)
        figures = {
            key if "_length/" in key else key.rpartition("/")[2]: value
            for key, value in expected.get("step2", expected).items()
        }
        wanted = {key: figures[key] for key in figures.keys() - {"adv", "generate_sequences", "throughput"}}
        found = log.steps[0].seconds | log.steps[0].sizes
        assert {key: found[key] for key in wanted} == approx(wanted, abs=0.001), row["file"]

"""What travels between ranks is plain arrays, so nothing that arrives can run as code."""

import pickle

import numpy as np
import pytest
from safetensors import SafetensorError

from hetrl.backends.torch.engine.batch import Episode
from hetrl.backends.torch.engine.output_transfer import decode_output, encode_output


def episode(length):
    tokens = np.arange(length, dtype=np.int32)
    written = tokens != 1
    return Episode(tokens[:2], tokens, -tokens[written].astype(np.float32), 0.1 * length, length, written)


@pytest.mark.parametrize(
    ("task", "output"),
    [
        ("rollout", {7: episode(3), 2: episode(1)}),
        ("reference", {5: np.array([0.1, 2], np.float32), 0: np.array([3], np.float32)}),
        ("rollout", {}),
        ("reward", {}),
    ],
)
def test_an_output_arrives_as_it_was_sent(task, output):
    assert repr(decode_output(task, encode_output(task, output))) == repr(output)


def test_a_pickle_is_refused():
    with pytest.raises(SafetensorError):
        decode_output("reward", pickle.dumps({0: np.zeros(1)}))

import torch
from transformers import DynamicCache, LlamaConfig

from hetrl.backends.torch.engine.kv_cache import new_cache


def test_it_holds_what_transformers_cache_does_and_is_seldom_copied():
    config, generator = LlamaConfig(num_hidden_layers=1), torch.Generator().manual_seed(0)
    ours, theirs, rows, homes = new_cache(config), DynamicCache(config=config), 4, []
    for turn, tokens in enumerate([5, 70, *[1] * 150]):
        keys, values = torch.randn(2, rows, 2, tokens, 3, generator=generator)
        found = ours.update(keys, values, 0)
        assert all(map(torch.equal, found, theirs.update(keys, values, 0)))
        homes.append(found[0])  # kept, so that no address is used again
        if turn == 80:
            for cache in (ours, theirs):
                cache.batch_select_indices(torch.tensor([0, 3]))
            rows = 2
    assert ours.get_seq_length() == 225
    assert len({home.data_ptr() for home in homes}) == 5

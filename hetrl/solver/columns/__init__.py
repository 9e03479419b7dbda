"""The rules that lay one task out on given GPUs, for an engine whose replicas may all differ."""

"""Lets verl train on CPUs, with Ray's declared GPUs as its devices. Its trainer and its pools stay its own.

verl and vLLM load it through entry points. verl hides a plug-in's failure to load, so to see one,
run `python -c "import verl_on_cpu.verl_plugin"`.
"""

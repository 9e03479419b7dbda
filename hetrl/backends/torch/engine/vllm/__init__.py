"""Rollout on vLLM. It takes torch.distributed's default group for itself, so it has processes of its own.

rollout.py    in each GPU's worker     starts the engine, and tells it when to wake, generate and sleep
server.py     in a child of that       vLLM's scheduler, or on a further node only its executor
worker.py     in vLLM's workers        loads the weights that arrive through `handover.py`
"""

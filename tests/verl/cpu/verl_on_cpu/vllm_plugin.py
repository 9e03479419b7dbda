"""What vLLM loads, in each of its processes."""


def register():
    from vllm import _custom_ops
    from vllm.model_executor.models import registry

    # oneDNN repacks each linear weight and empties its parameter, so no new weights could be loaded.
    _custom_ops._supports_onednn = False
    # It inspects a model's class in another process to keep CUDA out of this one, and imports all again.
    registry._run_in_subprocess = lambda inspect: inspect()

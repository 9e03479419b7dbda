"""What vLLM loads, in each of its processes."""

import multiprocessing
import os


def register():
    from vllm import _custom_ops
    from vllm.model_executor.models import registry, utils

    # oneDNN repacks each linear weight and empties its parameter, so no new weights could be loaded.
    _custom_ops._supports_onednn = False
    # It inspects a model's class in another process to keep CUDA out of this one, and imports all again.
    registry._run_in_subprocess = lambda inspect: inspect()
    # verl loads adapters by this method's earlier name.
    utils.WeightsMapper.get_unstacked_mapper = utils.WeightsMapper.get_rename_mapper
    if "HETRL_VLLM_WORKER" in os.environ:
        behave_as_on_a_gpu()


def behave_as_on_a_gpu():
    """Workers are forked, and sleep takes their memory: a CPU's keeps it, which hides a missing reload."""
    from vllm.v1.executor import multiproc_executor
    from vllm.v1.worker.cpu_worker import CPUWorker

    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
    asleep, execute = set(), CPUWorker.execute_model

    def sleep(worker, level=1):
        asleep.update(["weights", "kv_cache"])
        for parameter in worker.model_runner.get_model().parameters() if level == 2 else ():
            parameter.data.fill_(float("nan"))

    def wake_up(_, tags=None):
        asleep.difference_update(tags or list(asleep))

    def execute_model(worker, *arguments):
        assert not asleep
        return execute(worker, *arguments)

    def start_weight_update(worker, start=CPUWorker.start_weight_update):
        assert "weights" not in asleep
        start(worker)

    CPUWorker.sleep, CPUWorker.wake_up, CPUWorker.execute_model = sleep, wake_up, execute_model
    CPUWorker.start_weight_update = start_weight_update
